"""An engine, or where no GPU can run it an emulation of its graph, against the reference."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trtforge.compiler.graph.files import MODEL
from trtforge.core.errors import GraphError, UnsupportedError, listed
from trtforge.core.logs import log
from trtforge.core.precisions import QUANTIZED, SIXTEEN_BIT
from trtforge.core.records.dataset import EVALUATION, PREPROCESSING
from trtforge.core.records.graph import PreparedInfo
from trtforge.core.records.hardware import Gpu
from trtforge.core.records.lowered import LoweredInfo, graph_folder
from trtforge.core.samples import SampleSet
from trtforge.evaluate.validate.emulation import Emulation
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.prepared import PreparedReference
from trtforge.evaluate.validate.rebuilt import REBUILT, mark_as_unused, shipped_engine
from trtforge.evaluate.validate.settings import ValidateSettings
from trtforge.evaluate.validate.unmeasured import unmeasured
from trtforge.evaluate.validate.validator import Validator
from trtforge.evaluate.validate.verdict import Validation, whose_fault
from trtforge.runtime.checks.self_check import SelfCheck
from trtforge.runtime.manifest import Manifest

NO_SELF_CHECK = (
    "The model shows nothing on seeded inputs, so its bundle cannot check itself on another GPU."
)


def open_validator(
    settings: ValidateSettings, batch: int, dataset: Path, prepared: Path, reference: Path
) -> Validator:
    """Return the validator for one batch size, on the evaluation samples."""
    interface = PreparedInfo.load(prepared).interface
    graph = PreparedReference(prepared / "model.onnx", settings.onnxruntime_ops)
    return Validator(
        dataset,
        reference,
        interface,
        batch,
        settings.tolerance,
        settings.metric,
        graph,
        settings.calibrated,
    )


def run(
    settings: ValidateSettings,
    batch: int,
    *,
    dataset: Path,
    prepared: Path,
    reference: Path,
    lowered: Path,
    engine: Path,
    out: Path,
    searched: Path,
) -> None:
    """Write one cell's verdict, and the self-check of one that passes."""
    lowered = graph_folder(searched, lowered)
    manifest, graph = Manifest.load(engine), LoweredInfo.load(lowered)
    guided = graph.repaired and not settings.calibrated
    settings = settings.model_copy(update={"calibrated": True} if guided else {})
    validator = open_validator(settings, batch, dataset, prepared, reference)
    validator = validator.for_recipe(manifest.built_precision)
    validator.checks_held_out = manifest.built_precision not in QUANTIZED
    validator.interface = graph.interface
    result = Validation(
        status="unsupported",
        reason=manifest.unsupported,
        manifest=manifest,
        shares=graph.shares,
        dataset=validator.info.dataset,
        model_notes=validator.info.notes,
        notes=graph.notes,
        trials=graph.search.trials if graph.search else [],
        source_sha256=validator.info.source_sha256,
    )
    if guided and (held_out := validator.info.dataset.held_out):
        result.notes.append(f"The {held_out} samples that guided the repair count in no figure.")
    cell, self_check = _Cell(validator, lowered, engine, out / REBUILT, settings, result), None
    try:
        if manifest.unsupported:
            raise UnsupportedError(manifest.unsupported)
        manifest.read_engine(engine)
        if settings.gpu:
            manifest.check_gpu(settings.gpu)
        accuracy, self_check = cell.on_gpu(settings.gpu) if settings.gpu else cell.by_emulation()
        if cell.may_repair(accuracy):
            accuracy, self_check = cell.repaired(accuracy, prepared)
    except (UnsupportedError, GraphError) as error:
        result.reason = str(error)
    else:
        result.accuracy, result.validated_on = accuracy, "engine" if settings.gpu else "emulation"
        about = (settings.asked, settings.metric, accuracy, validator.info, validator.by_batch)
        for fails, text in list(unmeasured(*about)):
            (accuracy.problems if fails else result.notes).append(text)
        result.status = "failed" if accuracy.problems else "passed"
        result.reason = "\n".join(accuracy.problems) or None
        _illustrate(accuracy, dataset)
    result.notes += _remarks(result, settings)
    if result.status == "passed":
        if self_check:
            self_check.save(out)
        else:
            result.notes.append(NO_SELF_CHECK)
        if settings.gpu:
            from trtforge.evaluate.validate.gpu_decoding import check_gpu_decoding

            result.gpu_decoding = check_gpu_decoding(
                validator, shipped_engine(engine, cell.rebuilt)
            )
    if not (result.workaround or result.is_repaired):
        mark_as_unused(cell.rebuilt)
    result.save(out)
    where = f" on {result.validated_on}" if result.validated_on else ""
    log.info(f"{result.status}{where}. {result.reason or ''}".strip())


@dataclass
class _Cell:
    """The two ways to judge a cell. Each notes in `result` what it finds beside the accuracy."""

    validator: Validator
    lowered: Path
    engine: Path
    rebuilt: Path
    settings: ValidateSettings
    result: Validation

    def by_emulation(self) -> tuple[Accuracy, SelfCheck | None]:
        emulation = Emulation(self.validator, self.lowered, self.engine, self.settings)
        if (accuracy := emulation.judge()).problems:
            self.result.fault = "precision"
            return accuracy, None
        return accuracy, emulation.self_check()

    def on_gpu(self, gpu: Gpu) -> tuple[Accuracy, SelfCheck | None]:
        from trtforge.evaluate.search.rebuild import FailedCell
        from trtforge.evaluate.validate.engine import validate_engine

        validator, settings, result = self.validator, self.settings, self.result
        graph = self.lowered / MODEL
        found = validate_engine(validator, self.engine, gpu, settings.runs_under_load, graph)
        if found.accuracy.problems or settings.always_emulate:
            try:
                result.emulation = Emulation(validator, self.lowered, self.engine, settings).judge()
            except GraphError as error:
                result.notes.append(f"The graph could not be emulated: {error}")
        if found.accuracy.problems and result.emulation:
            result.fault = whose_fault(found.accuracy, result.emulation)
        # A piece is tried on a quiet GPU, so bisection cannot find what only the load test shows.
        is_race = found.load_test is not None and found.load_test.wrong > 0
        is_curable = result.emulation and not result.emulation.problems and not is_race
        if result.fault == "tensorrt" and is_curable and settings.workaround_seconds:
            log.info("The engine is wrong where its emulation is right. Looking for a workaround.")
            failed = FailedCell(validator, found.accuracy, self.lowered, self.engine, settings, gpu)
            workaround = failed.work_around(self.rebuilt)
            result.notes.append(workaround.note)
            if workaround.passed:
                found, result.fault = workaround.passed.findings, None
                result.workaround, result.manifest = workaround.note, Manifest.load(self.rebuilt)
                result.shares = failed.shares(workaround.model, result.shares)
        result.gpu, result.load_test = found.gpu, found.load_test
        return found.accuracy, found.self_check

    def may_repair(self, accuracy: Accuracy) -> bool:
        """Whether the cell fails for being in 16 bits, whatever else is wrong with its engine."""
        result = self.result
        is_coarse = result.fault == "precision" or (result.emulation and result.emulation.problems)
        is_wanted = self.settings.repair and result.manifest.built_precision in SIXTEEN_BIT
        return bool(accuracy.problems and is_wanted and is_coarse and not accuracy.inconsistent)

    def repaired(self, failed: Accuracy, prepared: Path) -> tuple[Accuracy, SelfCheck | None]:
        """The repair is imported by name, so that only the cache keys of 16-bit cells hold it."""
        module = importlib.import_module("trtforge.evaluate.search.repaired_cell")
        settings, result = self.settings, self.result
        cell = self.validator, failed, prepared, self.engine, settings, settings.repair
        if isinstance(outcome := module.CellRepair(*cell).run(self.rebuilt), str):
            failed.problems.append(outcome)
            return failed, None
        result.notes.append(f"{outcome.note} Before that: {failed.problems[0]}")
        result.repaired, result.fp32_sums = outcome.repair.layers, outcome.repair.fp32_sums
        result.manifest = Manifest.load(self.rebuilt)
        result.shares = outcome.shares.model_copy(update={"work": result.shares.work})
        result.fault, result.emulation, found = None, outcome.emulation, outcome.findings
        result.load_test = found.load_test
        return found.accuracy, found.self_check


def _remarks(result: Validation, settings: ValidateSettings) -> Iterator[str]:
    """The notes on the engine that the verdict is about."""
    for name, value in (
        result.manifest.environment.items() if not result.manifest.unsupported else ()
    ):
        yield (
            f"To stay exact this engine needs a process of its own, with {name}={value}. "
            "trtforge sets that as it loads the engine."
        )
    if norms := result.manifest.racing_norms:
        yield (
            "These group norms are written in a slower form, as their kernel races on a batch of "
            f"large images: {listed(norms, 4)}. One small, fixed batch size costs least."
        )
    if (test := result.load_test) and not test.wrong:
        if test.differing:
            yield test.summary
        if test.runs < settings.runs_under_load:
            yield (
                f"The engine is slow, so the load test stopped at {test.runs:,} runs. Raise "
                "validate.runs_under_load to give it more time."
            )


def _illustrate(accuracy: Accuracy, dataset: Path) -> None:
    if accuracy.changed and (dataset / PREPROCESSING).exists():
        from trtforge.evaluate.validate.thumbnails import add_thumbnails

        add_thumbnails(accuracy.changed, SampleSet(dataset / EVALUATION), dataset / PREPROCESSING)
