"""What each stage does for a model with `call`, whose modules are known only once it has run.

Export records the program and exports its modules. Prepare builds and validates each of those, as
the models of a project of their own. Validate and benchmark run the whole call. The rest are idle.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtforge.core import usercode
from trtforge.core.config.limits import ERRORS
from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import existing
from trtforge.core.records.call import RECORDED
from trtforge.project.declared.engines import BENCHMARK, VALIDATE
from trtforge.project.declared.models import DATASET, EXPORT, PREPARE
from trtforge.project.stage import MODEL, Key, Stage

if TYPE_CHECKING:
    from trtforge.project.context import Context

STEPS = "trtforge.project.steps"
MODEL_KEYS = {
    "source", "data", "call", "keep_in_pytorch", "depends_on", "metric", "scores", "accuracy",
}  # fmt: skip
LIMITS = {*ERRORS, "min_agreement", "max_metric_drop"}


def key_of(stage: Stage, context: "Context") -> Key | None:
    """Return a stage's key for one cell, whether or not its model has `call`."""
    if not (context.at.model and MODEL in stage.over):
        return stage.key(context)
    model = context.model
    if model.call:
        return KEYS[stage](context) if stage in KEYS else None
    if model.keep_in_pytorch:
        raise TrtforgeError("`keep_in_pytorch` applies only with `call`.", "Remove it.")
    if stage is DATASET and Path(model.data).name == RECORDED:
        files = context.checksums.of([Path(model.data)])
        return Key({"data": model.data}, files=files, module=f"{STEPS}.recorded_dataset")
    return stage.key(context)


def _running(context: "Context", step: str, settings: dict[str, Any], **more: Any) -> Key:
    """The key of a stage that runs the user's program."""
    model = context.model
    files = context.code(model.source) | context.code(model.call)
    if usercode.is_reference(model.data):
        files |= context.code(model.data)
    else:
        files |= context.checksums.of([existing(model.data, "the data")])
    files |= context.code(settings.get("metric"))
    settings |= model.model_dump(include={"source", "call", "data"})
    settings["sampling"] = context.params.dataset
    return Key(settings, context.source.libraries, files, module=f"{STEPS}.{step}", **more)


def _export_key(context: "Context") -> Key:
    model = context.model
    if not usercode.is_reference(model.source):
        raise TrtforgeError(
            f"`call` needs a model in PyTorch, and the source is {model.source}.",
            "Set `source: module:function` to a function that makes the model.",
        )
    given = model.model_dump(exclude_defaults=True)
    idle = sorted(given.keys() - MODEL_KEYS)
    idle += [f"accuracy.{key}" for key in given.get("accuracy", {}).keys() - LIMITS]
    idle += [f"scores.{name}" for name in model.scores if name != "metric" or not model.metric]
    idle += [
        f"validate.tolerances.{precision}.{key}"
        for precision, budget in context.params.validation.tolerances.items()
        for key in budget.model_dump(exclude_none=True).keys() - LIMITS
        if all(each.call for each in context.params.models.values())
    ]
    if idle:
        raise TrtforgeError(f"`{idle[0]}` does not apply to a model with `call`.", "Remove it.")
    settings = {
        "batch_sizes": sorted(context.params.batch_sizes),
        "keep_in_pytorch": model.keep_in_pytorch,
        "opset": context.params.export.opset,
    }
    return _running(context, "call_export", settings)


def _modules_key(context: "Context") -> Key:
    sections = {"precisions", "lower", "auto", "build", "validation"}
    params = context.params.model_dump(mode="json", include=sections, exclude_defaults=True)
    params.get("build", {}).pop("profile", None)
    for budget in params.get("validate", {}).get("tolerances", {}).values():
        for key in budget.keys() - {*ERRORS}:  # The others are for the results of the whole.
            del budget[key]
    accuracy = context.model.accuracy.model_dump(include={*ERRORS}, exclude_none=True)
    machine = [context.machine.runtime, context.machine.gpu]
    return Key(
        {"params": params, "accuracy": accuracy, "machine": machine},
        ("onnxruntime", "polygraphy"),
        # The project of the modules may run any stage.
        code=["compiler/**/*.py", "evaluate/**/*.py", "runtime/**/*.py", "project/steps/*.py"],
        uses_gpu=bool(context.machine.gpu),
        module=f"{STEPS}.call_modules",
    )


def _validate_key(context: "Context") -> Key:
    gpu = context.machine.gpu
    settings = {"tolerance": context.tolerance, "metric": context.model.metric, "gpu": gpu}
    return _running(context, "call_validate", settings, uses_gpu=bool(gpu))


def _benchmark_key(context: "Context") -> Key | None:
    if not (gpu := context.machine.gpu):
        return None
    settings = {"method": context.params.benchmark, "gpu": gpu}
    key = _running(context, "call_benchmark", settings, uses_gpu=True)
    context.functions.clear()  # Validation traces them, and this stage follows it.
    return key


KEYS: dict[Stage, Callable[["Context"], Key | None]] = {
    EXPORT: _export_key,
    PREPARE: _modules_key,
    VALIDATE: _validate_key,
    BENCHMARK: _benchmark_key,
}
