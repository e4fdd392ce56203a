"""Settings that are valid, and yet have no effect on this project or this machine."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from trtforge.core import usercode
from trtforge.core.config.recipe import RECIPE_PRECISIONS
from trtforge.core.precisions import CALIBRATED, FULL_WIDTH, QUANTIZED, SIXTEEN_BIT
from trtforge.core.records.hardware import Machine
from trtforge.ingest.datasets.kinds import GENERATED
from trtforge.ingest.sources import find_source
from trtforge.project.params.schema import Model, Params


def idle_settings(params: Params, machine: Machine) -> list[str]:
    """Return a sentence for each setting that has no effect and is not at its default."""
    found = list(_project(params, machine.gpu is not None))
    if not machine.runtime.has_levels:
        why = "TensorRT-RTX builds the same engine at every level"
        found += [(f"{section}.optimization_level", why) for section in _with_levels(params)]
    if not machine.runtime.takes_plugins:
        why = "TensorRT-RTX takes no plugin, so the operator runs on the host. Use classic TensorRT"
        found += [(f"models.{name}.plugins", why) for name, m in params.models.items() if m.plugins]
    for name, model in params.models.items():
        found += [(f"models.{name}.{key}", why) for key, why in _model(model, params)]
    return [f"{path} has no effect: {why}." for path, why in found]


def _changed(section: BaseModel, *keys: str) -> list[str]:
    return list(section.model_dump(include=set(keys) or None, exclude_defaults=True))


def _with_levels(params: Params) -> Iterator[str]:
    if _changed(params.build, "optimization_level"):
        yield "build"
    for name, model in params.models.items():
        for batch, recipe in model.recipes.items():
            if recipe.optimization_level is not None:
                yield f"models.{name}.recipes.{batch}"


def _project(params: Params, has_gpu: bool) -> Iterator[tuple[str, str]]:
    listed, models = {name.lower() for name in params.precisions}, params.models.values()
    in_search = set(params.auto.precisions) if "auto" in listed else set()
    pinned = {recipe.precision for model in models for recipe in model.recipes.values()}
    calibrates = {*CALIBRATED} & (listed | in_search | (pinned if in_search else set()))
    searches = "auto" in listed and any(_engine_sizes(params) - {*m.recipes} for m in models)
    files = all(model.source.lower().endswith(".onnx") for model in models)
    sections = {
        "export": (files, _changed(params.export), "every source is ONNX already"),
        "lower": (not calibrates, _changed(params.lower, "calibration"), "nothing is int8 or fp8"),
        "auto": (not searches, _changed(params.auto), "no cell searches for a recipe"),
        "benchmark": (
            not has_gpu,
            _changed(params.benchmark, "streams", "cold_l2", "export_times", "items"),
            "there is no GPU to time on",
        ),
        "report": (not has_gpu, _changed(params.report, "max_p99_ms"), "no engine is timed"),
        "validate": (
            not has_gpu,
            _changed(params.validation, "always_emulate"),
            "with no GPU every cell is emulated anyway",
        ),
    }
    for section, (is_idle, keys, why) in sections.items():
        yield from ((f"{section}.{key}", why) for key in keys if is_idle)
    for key in (
        () if has_gpu else _changed(params.validation, "runs_under_load", "workaround_seconds")
    ):
        yield f"validate.{key}", "there is no GPU to run an engine"
    if searches and not has_gpu and _changed(params.auto, "seconds"):
        yield "auto.seconds", "with no GPU the search stops at the first accurate recipe"
    if params.lower.repair is not None and listed <= {*FULL_WIDTH}:
        yield "lower.repair", "no precision has 16 bits or fewer"
    if _changed(params.lower, "repair_seconds"):
        if params.lower.repair is False:
            yield "lower.repair_seconds", "lower.repair is false"
        elif listed.isdisjoint((*SIXTEEN_BIT, "auto")):
            yield "lower.repair_seconds", "no precision has 16 bits"
    if params.build.profile == "dynamic" and len(params.batch_sizes) == 1:
        yield "build.profile", "there is only one batch size"
    built = listed | {*RECIPE_PRECISIONS} if "auto" in listed else listed
    for precision in sorted(params.validation.tolerances.keys() - built):
        yield f"validate.tolerances.{precision}", "that precision is not listed"


def _model(model: Model, params: Params) -> Iterator[tuple[str, str]]:
    listed = {name.lower() for name in params.precisions}
    functions = (model.source, model.data, model.calibration_data, model.metric)
    if model.depends_on and not any(usercode.is_reference(each or "") for each in functions):
        yield "depends_on", "the model names no function of yours"
    if not model.parity and not find_source(model.source).library:
        yield "parity", "the model has no library to be compared with"
    if model.keep_fp32 and listed <= {*FULL_WIDTH}:
        yield "keep_fp32", "no precision is below 32 bits"
    if model.keep_16bit and listed.isdisjoint((*QUANTIZED, "auto")):
        yield "keep_16bit", "no precision is below 16 bits"
    is_local = Path(model.source.removeprefix("hf:")).is_dir()
    if model.revision and (model.checkpoint or is_local):
        yield "revision", "the weights are not from the hub"
    if model.labels == "none" and model.data in GENERATED:
        yield "labels", f"{model.data} has none"
    if model.calibration_data == model.data and model.data not in GENERATED:
        yield "calibration_data", "it is the same as `data`, which is split as usual"
    elif model.calibration_data and not params.dataset.calibration_samples:
        yield "calibration_data", "dataset.calibration_samples is 0"
    for name in (name for name, limits in model.scores.items() if not _changed(limits)):
        yield f"scores.{name}", "it sets no limit"
    for batch, recipe in model.recipes.items():
        if "auto" not in listed:
            yield f"recipes.{batch}", "auto is not among the precisions"
        elif batch not in _engine_sizes(params):
            yield f"recipes.{batch}", "no engine is tuned for that batch size"
        if recipe.calibration and recipe.precision not in CALIBRATED:
            yield f"recipes.{batch}.calibration", f"{recipe.precision} is not calibrated"
        if recipe.keep_16bit and recipe.precision not in QUANTIZED:
            yield f"recipes.{batch}.keep_16bit", f"{recipe.precision} is not below 16 bits"


def _engine_sizes(params: Params) -> set[int]:
    is_dynamic = params.build.profile == "dynamic"
    return {max(params.batch_sizes)} if is_dynamic else set(params.batch_sizes)
