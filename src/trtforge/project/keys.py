"""Each stage's cache key: its settings, and the code, libraries and files that it reads."""

import functools
import importlib.util
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import trtforge
from trtforge import usercode
from trtforge.config import settings as s
from trtforge.config.limits import Tolerance, limits_for
from trtforge.config.params import QUANTIZED, Benchmark, Budget, Model, Params
from trtforge.datasets import kinds as data_kinds
from trtforge.engine.machine import target_for
from trtforge.errors import TrtforgeError
from trtforge.inputs import existing, existing_file
from trtforge.project.checksums import Checksums, imported_files
from trtforge.project.layout import Cell
from trtforge.project.revisions import stored_results
from trtforge.sources import kinds as source_kinds
from trtforge.stored import digest, sha256

Key = tuple[Path, dict[str, Any]]
LIBRARY = Path(trtforge.__file__).parent
GRAPHS = ("onnx", "onnx-ir", "onnxruntime")
LOWERING = (*GRAPHS, "nvidia-modelopt")
SEARCHING = (*LOWERING, "polygraphy")
FRAMEWORKS = {"timm": ("timm",), "hf": ("transformers",), "keras": ("keras",)}
DECODERS = {"photos": ("scikit-image", "pillow"), "images": ("pillow",), "random": ("numpy",)}
REPORTED = ("trtforge", "polygraphy", "nvidia-modelopt", "onnx", "onnxruntime", "torch")
NOT_IMPORTED = {"report": "report/templates/*", "package": "package/triton_model.py"}
# Keys that only some kinds of source have a use for.
ONLY_FOR = {"revision": ("timm", "hf"), "checkpoint": ("timm", "module"), "inputs": ("module",)}


def all_keys(params: Params, machine: s.Machine) -> dict[Path, dict[str, Any]]:
    checksums, keys = Checksums(), dict[Path, dict[str, Any]]()
    for name, model in params.models.items():
        try:
            keys |= dict(_ModelKeys(name, model, params, machine, checksums).all())
        except TrtforgeError as error:
            raise TrtforgeError(f'model "{name}": {error}') from error
    checksums.save()
    for precision in params.precisions:
        wanted = s.SupportSettings(precision=precision.lower(), target=target_for(machine))
        keys |= [_key("support", Cell(precision=precision), wanted)]
    keys |= [
        _key("benchmark", Cell(), s.BenchmarkSettings(method=params.benchmark, gpu=machine.gpu))
    ]
    keys |= [_key("gate", Cell(), s.GateSettings(budgets=params.gate))]
    keys |= [_key("package", Cell(), s.PackageSettings(package=params.package))]
    beside = {name: digest(stored_results(name).model_dump_json()) for name in params.report.beside}
    inputs = [params.batch_sizes, params.report.model_dump(), beside]
    report = s.ReportSettings(
        models=list(params.models),
        precisions=params.precisions,
        batch_sizes=params.batch_sizes,
        machine=machine,
        method=params.benchmark,
        budgets=params.gate,
        report=params.report,
        versions=_versions(REPORTED),
        inputs_digest=digest([inputs, {str(path): key for path, key in keys.items()}]),
    )
    return keys | dict([_key("report", Cell(), report)])


class _ModelKeys:
    def __init__(
        self, name: str, model: Model, params: Params, machine: s.Machine, checksums: Checksums
    ) -> None:
        self.name, self.model, self.params, self.machine = name, model, params, machine
        self.checksums, self.cell = checksums, Cell(name)
        self.ort_ops = checksums.of(
            existing_file(p, "an operator library") for p in model.onnxruntime_ops
        )
        self.plugins = checksums.of(existing_file(p, "a plugin library") for p in model.plugins)
        self.target = target_for(machine, list(self.plugins))
        self.graph: dict[str, Any] = {"onnxruntime_ops": list(self.ort_ops)}

    def all(self) -> Iterator[Key]:
        if self.model.input_type and "auto" not in map(str.lower, self.params.precisions):
            raise TrtforgeError(
                "`input_type` applies only to the precision auto.", "Add auto to `precisions`."
            )
        yield self._export()
        yield _key("check", self.cell, self.target, GRAPHS, self.plugins)
        yield self._dataset()
        for stage in ("prepare", "reference"):
            yield _key(stage, self.cell, s.GraphSettings(**self.graph), GRAPHS, self.ort_ops)
        method = self.params.benchmark.model_dump(include={"warmup_ms", "duration_s", "iterations"})
        baseline = s.BaselineSettings(
            **self.graph, method=Benchmark(**method), cpu=self.machine.cpu
        )
        yield _key("baseline", self.cell, baseline, GRAPHS, self.ort_ops)
        for precision in self.params.precisions:
            yield from self._precision(Cell(self.name, precision), precision.lower())

    def _export(self) -> Key:
        model, kind = self.model, source_kinds.kind_of(self.model.source)
        for key, kinds in ONLY_FOR.items():
            if getattr(model, key) and kind not in kinds:
                raise TrtforgeError(
                    f"`{key}` does not apply to the source {model.source}.", "Remove it."
                )
        files, revision = source_kinds.source_files(model.source), None
        if model.checkpoint:
            files.append(existing_file(model.checkpoint, "the checkpoint"))
        if kind in ("timm", "hf") and not files:
            revision = source_kinds.hub_file(model.source, model.revision).parent.name
        wanted = s.ExportSettings(source=model.source)
        if kind != "onnx":
            wanted = s.ExportSettings(
                source=model.source,
                revision=revision,
                checkpoint=model.checkpoint,
                inputs=model.inputs,
                shapes={
                    key: span
                    for key, span in model.shapes.items()
                    if (kind, key) != ("hf", "sequence")
                },
                opset=self.params.export.opset,
            )
        libraries = () if kind == "onnx" else ("torch", "onnxscript", *FRAMEWORKS.get(kind, ()))
        read = self.checksums.of(files) | (self._code(model.source) if kind == "module" else {})
        return _key("export", self.cell, wanted, (*GRAPHS, *libraries), read)

    def _dataset(self) -> Key:
        model, read, libraries = self.model, dict(self.ort_ops), list[str]()
        for data in filter(None, [model.data, model.calibration_data]):
            kind = data_kinds.kind_of(data)
            libraries += DECODERS.get(kind, ())
            if kind == "loader":
                read |= self._code(data)
            elif data not in data_kinds.GENERATED:
                read |= self.checksums.of([existing(data, "the data")])
        if model.labels not in (None, "none"):
            read |= self.checksums.of([existing_file(model.labels or "", "the labels")])
        if isinstance(model.classes, str):
            read |= self.checksums.of([existing_file(model.classes, "the list of classes")])
        if model.tokenizer:
            source = f"hf:{model.tokenizer.removeprefix('hf:')}"
            folders = source_kinds.source_files(source)
            read |= self.checksums.of(folders) or {
                source: source_kinds.hub_file(source, None).parent.name
            }
        if model.tokenizer or model.source.startswith("hf:"):
            libraries.append("transformers")
        wanted = s.DatasetSettings(
            **(dict(model) | self.graph),
            has_metric=bool(model.metric),
            sampling=self.params.dataset,
        )
        return _key("dataset", self.cell, wanted, libraries, read)

    def _precision(self, cell: Cell, precision: str) -> Iterator[Key]:
        model, params = self.model, self.params
        shared = {str(key): budget for key, budget in params.validation.tolerances.items()}
        budgets = (shared.get(precision, Budget()), model.accuracy)
        tolerance = Tolerance(
            default=limits_for(precision, *budgets),
            outputs={n: limits_for(precision, *budgets, own) for n, own in model.outputs.items()},
        )
        read = self.ort_ops | (self._code(model.metric) if model.metric else {})
        validate = s.ValidateSettings(
            **self.graph,
            tolerance=tolerance,
            metric=model.metric,
            always_emulate=params.validation.always_emulate,
            gpu=self.machine.gpu,
        )
        yield _key("validate", cell, validate, ("polygraphy", "onnxruntime"), read)

        # A user's metric finds its truth by the samples' names, which it knows only for `data`.
        metric = None if model.calibration_data else model.metric
        goal = s.Goal(**self.graph, tolerance=tolerance, metric=metric)
        lower = s.LowerSettings(**self.graph, precision=precision)
        if precision not in ("fp32", "tf32"):
            lower.keep_fp32 = model.keep_fp32
        if precision in (*QUANTIZED, "auto"):
            lower.keep_16bit, lower.calibration = model.keep_16bit, params.lower.calibration
        has_budget = any(each != Budget() for each in (*budgets, *model.outputs.values()))
        repairs = has_budget if params.lower.repair is None else params.lower.repair
        if precision in QUANTIZED and repairs:
            lower.repair = goal
            yield _key("lower", cell, lower, SEARCHING, read, also_runs="repair")
        else:
            yield _key("lower", cell, lower, LOWERING, self.ort_ops)

        sizes = (min(params.batch_sizes), max(params.batch_sizes))
        engine = s.BuildSettings(
            target=self.target,
            optimization_level=params.build.optimization_level,
            workspace_mib=params.build.workspace_mib,
            batch_range=sizes if params.build.profile == "dynamic" else None,
        )
        build = s.BuildStageSettings(engine=engine)
        if precision == "auto":
            build.search = s.SearchSettings(
                lower=lower,
                goal=goal,
                auto=params.auto,
                recipes=model.recipes,
                input_type=model.input_type,
                gpu=self.machine.gpu,
            )
            if model.recipes.keys() >= set(params.batch_sizes):
                build.search.gpu = None  # With nothing to search for, any machine can build it.
            build.search.code = digest([_stage_code("tune"), _versions(SEARCHING), read])
        yield _key("build", cell, build, ("polygraphy",), self.plugins)

    def _code(self, reference: str) -> dict[str, str]:
        """The user's function: its module, those beside it that it imports, and `depends_on`."""
        if not usercode.is_reference(reference):
            raise TrtforgeError(f'"{reference}" is not of the form module:function.')
        module = reference.split(":")[0]
        files = imported_files(module, Path())
        read = self.checksums.of(
            [*files, *(existing(p, "a dependency") for p in self.model.depends_on)]
        )
        if files:
            return read
        spec = importlib.util.find_spec(module.split(".")[0])
        if spec is None or spec.origin is None:
            expected = f"{module.replace('.', '/')}.py"
            raise TrtforgeError(
                f'cannot find the module "{module}".', f"Put {expected} in the project."
            )
        root = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
        return read | {
            module: digest(
                list(self.checksums.of(imported_files(module, root, installed=True)).values())
            )
        }


def _key(
    stage: str,
    cell: Cell,
    settings: BaseModel,
    libraries: Iterable[str] = (),
    files: dict[str, str] | None = None,
    also_runs: str = "",
) -> Key:
    return cell.key(stage), {
        "settings": settings.model_dump(mode="json"),
        "code": [_stage_code(step) for step in (stage, also_runs) if step],
        "versions": _versions(tuple(libraries)),
        "files": files or {},
    }


@functools.cache
def _stage_code(stage: str) -> str:
    files = imported_files(f"trtforge.steps.{stage}", LIBRARY.parent, installed=True)
    files += sorted(LIBRARY.glob(NOT_IMPORTED[stage])) if stage in NOT_IMPORTED else []
    return digest([sha256(file) for file in files])


def _versions(names: Iterable[str]) -> dict[str, str]:
    return {name: version for name in names if (version := _version(name))}


@functools.cache
def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return _version("onnxruntime-gpu") if name == "onnxruntime" else None
