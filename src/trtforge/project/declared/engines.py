"""The stages that make, validate and time each engine."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trtforge import tasks
from trtforge.core.precisions import FULL_WIDTH, QUANTIZED, SIXTEEN_BIT, calibrates
from trtforge.project.declared.models import (
    CALIBRATION,
    DATASET,
    EVALUATION,
    ITEMS,
    PREPARE,
    REFERENCE,
    SCORE,
    TENSORRT,
)
from trtforge.project.layout import HISTORY, MODELS, RESULTS
from trtforge.project.stage import BATCH, MODEL, PRECISION, Key, Needs, Place, Stage

if TYPE_CHECKING:
    from trtforge.project.context import Context
    from trtforge.project.params.schema import Params

CELL = (MODEL, PRECISION, BATCH)
# These are opened as shared libraries, so no import shows them.
GPU_DECODER = ("nvidia-cuda-nvrtc", "nvidia-nvjpeg")
KERNELS = "runtime/*/*.cu"
SERVING_ON_GPU = (
    TENSORRT,
    "cuda.core",
    "trtforge.serve.gpu_answers",
    "trtforge.serve.gpu_images",
    "trtforge.serve.jpeg_files",
)


def _support_key(context: "Context") -> Key:
    target = context.machine.target()
    return Key({"precision": context.precision, "target": target}, uses_gpu=bool(target.gpu))


SUPPORT = Stage(
    "support",
    "Find what this TensorRT builds at one precision.",
    over=(PRECISION,),
    folder=MODELS / "support",
    key=_support_key,
    needs=Needs.GPU,
    seconds=1,
)


def _goal(context: "Context") -> tuple[dict[str, Any], dict[str, str]]:
    """What a search has to meet, and the files that judging it reads."""
    # A user's metric finds its truth by the samples' names, which it knows only for `data`.
    metric = None if context.model.calibration_data else context.model.metric
    goal = context.graph | {"tolerance": context.tolerance, "metric": metric}
    return goal, context.operators | context.code(metric)


def lower_settings(context: "Context") -> dict[str, Any]:
    """Return the settings for lowering, with only the keys that bear on this precision."""
    settings, precision = context.graph | {"precision": context.precision}, context.precision
    if precision not in FULL_WIDTH:
        settings["keep_fp32"] = context.model.keep_fp32
    if precision in (*QUANTIZED, "auto"):
        settings["keep_16bit"] = context.model.keep_16bit
        settings["calibration"] = context.params.lower.calibration
    if precision in ("fp32", "int8", "auto") and context.machine.runtime.name == "tensorrt":
        settings["runtime"] = context.machine.runtime
    return settings


def _lower_key(context: "Context") -> Key | None:
    if context.precision == "auto":
        return None
    settings, repair = lower_settings(context), context.params.lower.repair
    if context.precision in QUANTIZED and (context.has_budget if repair is None else repair):
        settings["repair"], files = _goal(context)
        code = ["trtforge.evaluate.search.repair", *context.task_code]
        return Key(settings, files=files, code=code)
    return Key(settings, files=context.operators)


LOWER = Stage(
    "lower",
    "Lower the graph to one precision.",
    over=(MODEL, PRECISION),
    reads={"prepared": PREPARE, "calibration": CALIBRATION, "support": SUPPORT},
    folder=MODELS / "lowered",
    key=_lower_key,
    late_imports=("onnxruntime",),
    copies=10,
    seconds=8,
)


def _engine_settings(context: "Context") -> dict[str, Any]:
    build, sizes = context.params.build, context.params.batch_sizes
    return {
        "target": context.target,
        "batch_range": (min(sizes), max(sizes)) if build.profile == "dynamic" else None,
        **build.model_dump(include={"optimization_level", "workspace_mib", "timeout_s"}),
    }


def _after_the_score(params: "Params", at: Place) -> list[Stage]:
    model = params.models[at.model]
    return [SCORE] if model.metric or model.scores else []


def _search_key(context: "Context") -> Key | None:
    if context.precision != "auto":
        return None
    engine, model = _engine_settings(context), context.model
    settings: dict[str, Any] = {"lower": lower_settings(context), "build": engine}
    settings["input_type"] = model.input_type
    batch = engine["batch_range"][1] if engine["batch_range"] else context.at.batch
    if batch in model.recipes:  # With nothing to search for, any machine can do it.
        return Key(settings | {"pinned": model.recipes[batch]}, files=context.operators)
    settings["goal"], files = _goal(context)
    settings |= {"auto": context.params.auto, "gpu": context.machine.gpu}
    settings["repairs"] = _repairs_16_bits(context)
    files, gpu = files | context.plugins, bool(settings["gpu"])
    return Key(settings, files=files, code=context.task_code, uses_gpu=gpu)


def _is_dynamic(context: "Context") -> bool:
    """DVC cannot choose stages by a setting, so those for a dynamic profile are otherwise idle."""
    return context.params.build.profile == "dynamic" and len(context.params.batch_sizes) > 1


DYNAMIC_SEARCH = Stage(
    "dynamic_search",
    "For auto with a dynamic profile, search once for all batch sizes. Otherwise it is idle.",
    does_work_of="search",
    over=(MODEL, PRECISION),
    reads={"prepared": PREPARE, "calibration": CALIBRATION, "support": SUPPORT},
    folder=MODELS / "dynamic_search",
    key=lambda context: _search_key(context) if _is_dynamic(context) else None,
    arguments=lambda settings: {"batch": settings.build.batch_range[1], "dynamic": None},
    after=_after_the_score,
    needs=Needs.GPU_ALONE,
    late_imports=("onnxruntime", TENSORRT),
    cores=16,
    copies=10,
    seconds=60,
)

SEARCH = replace(
    DYNAMIC_SEARCH,
    name="search",
    summary="For auto, find the fastest recipe that is accurate. For other precisions it is idle.",
    over=CELL,
    reads={**DYNAMIC_SEARCH.reads, "dynamic": DYNAMIC_SEARCH},
    folder=MODELS / "search",
    key=_search_key,
    arguments=lambda settings: {},
)


def _build_key(context: "Context") -> Key:
    return Key(
        {"engine": _engine_settings(context), **context.graph},
        files=context.plugins | context.operators,
        uses_gpu=bool(context.target.gpu),
    )


DYNAMIC_BUILD = Stage(
    "dynamic_build",
    "With a dynamic profile, build one engine for all batch sizes. Otherwise it is idle.",
    does_work_of="build",
    over=(MODEL, PRECISION),
    reads={"lowered": LOWER, "searched": DYNAMIC_SEARCH},
    folder=MODELS / "dynamic_engines",
    key=lambda context: _build_key(context) if _is_dynamic(context) else None,
    arguments=lambda settings: {"batch": settings.engine.batch_range[1], "dynamic": None},
    after=_after_the_score,
    needs=Needs.GPU,
    late_imports=(TENSORRT,),
)

BUILD = Stage(
    "build",
    "Build one engine, or copy the dynamic one.",
    over=CELL,
    reads={"lowered": LOWER, "searched": SEARCH, "dynamic": DYNAMIC_BUILD},
    folder=MODELS / "engines",
    key=_build_key,
    after=_after_the_score,
    key_over=(MODEL, PRECISION),
    needs=Needs.GPU,
    late_imports=(TENSORRT,),
)


def _repairs_16_bits(context: "Context") -> bool:
    return context.precision in (*SIXTEEN_BIT, "auto") and context.params.lower.repair is not False


def _validate_key(context: "Context") -> Key:
    gpu, metric = context.machine.gpu, context.model.metric
    settings = context.graph | {"tolerance": context.tolerance, "metric": metric, "gpu": gpu}
    settings |= {"asked": context.asked, "calibrated": calibrates(context.precision)}
    if gpu:
        settings |= context.params.validation.model_dump(exclude={"tolerances"})
    files, code = context.operators | context.code(metric), [*context.task_code, KERNELS]
    if _repairs_16_bits(context):
        seconds = context.params.lower.repair_seconds
        repair = {"lower": lower_settings(context), "seconds": seconds}
        code.append("trtforge.evaluate.search.repaired_cell")
        if context.precision == "auto":
            repair["input_type"] = context.model.input_type
            code.append("trtforge.evaluate.search.recipes")
        settings |= {"repair": repair}
    return Key(
        settings,
        GPU_DECODER if gpu else (),
        files,
        code,
        uses_gpu=bool(gpu),
        shares_work=not gpu,
    )


VALIDATE = Stage(
    "validate",
    "Compare one engine with the reference.",
    over=CELL,
    reads={
        "dataset": DATASET,
        "prepared": PREPARE,
        "reference": REFERENCE,
        "lowered": LOWER,
        "searched": SEARCH,
        "engine": BUILD,
    },
    folder=RESULTS / "validation",
    key=_validate_key,
    key_over=(MODEL, PRECISION),
    needs=Needs.GPU,
    seconds=6,
    late_imports=("onnxruntime", "numpy.ma"),
    gpu_imports=(
        "trtforge.evaluate.search.rebuild",
        "trtforge.evaluate.validate.gpu_decoding",
        *SERVING_ON_GPU,
    ),
)


def _benchmark_key(context: "Context") -> Key:
    settings = {"method": context.params.benchmark, "gpu": context.machine.gpu}
    if not context.machine.gpu:
        return Key(settings)
    return Key(settings, GPU_DECODER, code=[*tasks.TASKS.modules(), KERNELS], uses_gpu=True)


BENCHMARK = Stage(
    "benchmark",
    "Time one engine.",
    over=CELL,
    reads={"samples": EVALUATION, "items": ITEMS, "engine": BUILD, "rebuilt": VALIDATE / "rebuilt"},
    folder=RESULTS / "timing",
    key=_benchmark_key,
    key_over=(MODEL,),
    arguments=lambda settings: {"history": HISTORY},
    needs=Needs.GPU_ALONE,
    seconds=4,
    gpu_imports=("trtforge.evaluate.benchmark.engine", "numpy.ma", *SERVING_ON_GPU),
)


def _baseline_key(context: "Context") -> Key:
    method = context.params.benchmark.model_dump(include={"warmup_ms", "duration_s", "iterations"})
    settings = context.graph | {"method": method, "cpu": context.machine.cpu}
    return Key(settings, files=context.operators)


BASELINE = Stage(
    "baseline",
    "Time the model in ONNX Runtime on the CPU.",
    over=(MODEL, BATCH),
    reads={"samples": EVALUATION, "prepared": PREPARE},
    folder=RESULTS / "baseline",
    key=_baseline_key,
    key_over=(MODEL,),
    arguments=lambda settings: {"history": HISTORY},
    needs=Needs.CPU_ALONE,
    late_imports=("onnxruntime", "numpy.ma"),
    seconds=1,
)
