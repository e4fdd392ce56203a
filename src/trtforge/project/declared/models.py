"""The stages that run once for each model."""

from typing import TYPE_CHECKING

from trtforge import tasks
from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import existing, is_yolo_dataset
from trtforge.core.precisions import FULL_WIDTH, QUANTIZED
from trtforge.ingest.datasets import kinds as data_kinds
from trtforge.ingest.sources import find_source
from trtforge.project.layout import MODELS
from trtforge.project.stage import MODEL, Key, Needs, Place, Stage

if TYPE_CHECKING:
    from trtforge.ingest.sources.source import Source
    from trtforge.project.context import Context
    from trtforge.project.params.schema import Params

# Classic TensorRT is never imported before a fork.
TENSORRT = "tensorrt_rtx"
# Keys that only some kinds of source have a use for.
SOURCE_KEYS = ("revision", "checkpoint", "inputs")
DATA_KEYS = {
    "data", "calibration_data", "labels", "classes", "preprocess", "tokenizer", "shapes",
    "batch_axis", "task", "audio", "postprocess", "buckets",
}  # fmt: skip


def _export_key(context: "Context") -> Key:
    model, source = context.model, context.source
    for key in SOURCE_KEYS:
        if getattr(model, key) and key not in source.keys:
            raise TrtforgeError(
                f"`{key}` does not apply to the source {model.source}.", "Remove it."
            )
    if model.input_type and "auto" not in map(str.lower, context.params.precisions):
        raise TrtforgeError(
            "`input_type` applies only to the precision auto.", "Add auto to `precisions`."
        )
    files, code = context.checksums.of(source.files()), _modules_of(source)
    named = {"task": task} if (task := source.export_task(model.task)) else {}
    if source.is_exported:
        return Key({"source": model.source} | named, source.libraries, files, code)
    files |= context.files([model.checkpoint], "the checkpoint")
    settings = {
        "source": model.source,
        "revision": None if model.checkpoint else source.commit(model.revision),
        "checkpoint": model.checkpoint,
        "inputs": model.inputs,
        "shapes": {k: span for k, span in model.shapes.items() if k not in source.free_axes},
        "opset": context.params.export.opset,
    }
    code += map(tasks.TASKS.module, source.tasks)
    return Key(settings | named, source.libraries, files | context.code(source.function), code)


def _modules_of(source: "Source") -> list[str]:
    """They are imported by name, so no import statement shows them."""
    return [type(source).__module__, *filter(None, [(source.exporter or "").partition(":")[0]])]


def _exporter(params: "Params", at: Place) -> tuple[str, ...]:
    source = find_source(params.models[at.model].source)
    return (*_modules_of(source), *source.warm_imports) if source.warm_imports else ()


EXPORT = Stage(
    "export",
    "Export a model to ONNX.",
    over=(MODEL,),
    folder=MODELS / "export",
    key=_export_key,
    seconds=15,
    heavy_imports=_exporter,
)


def _check_key(context: "Context") -> Key:
    model, target = context.model, context.target
    keys = ("shapes", "batch_axis", "outputs", "keep_fp32", "keep_16bit")
    named: dict[str, object] = {key: list(getattr(model, key)) for key in keys}
    listed = {name.lower() for name in context.params.precisions}
    if listed <= {*FULL_WIDTH}:  # The report says that such a key is idle, whatever it names.
        named["keep_fp32"] = []
    if listed.isdisjoint((*QUANTIZED, "auto")):
        named["keep_16bit"] = []
    named["has_operator_libraries"] = bool(model.onnxruntime_ops)
    settings = {"target": target, "named": named}
    return Key(settings, files=context.plugins, uses_gpu=bool(target.gpu))


CHECK = Stage(
    "check",
    "List all that stops the model, and see whether TensorRT imports it whole.",
    over=(MODEL,),
    reads={"export": EXPORT},
    folder=MODELS / "check",
    key=_check_key,
    late_imports=(TENSORRT,),
    needs=Needs.GPU,
)


def _dataset_key(context: "Context") -> Key:
    model, files, libraries = context.model, context.operators, list[str]()
    commits = {}
    for data in filter(None, [model.data, model.calibration_data]):
        kind = data_kinds.kind_of(data, any_file=context.may_read_its_own_data)
        if kind == "photos":
            libraries.append(data_kinds.PHOTOS_LIBRARY)
        if kind == "loader":
            files |= context.code(data)
        elif is_yolo_dataset(data):
            from trtforge.tasks.readers.yolo_dataset import YoloDataset

            sampling = context.params.dataset
            read = YoloDataset(data).files(sampling.calibration_samples, sampling.seed)
            files |= context.checksums.of(read)
        elif data not in data_kinds.GENERATED:
            files |= context.checksums.of([existing(data, "the data")])
    if model.labels and model.labels != "none":
        files |= context.checksums.of([existing(model.labels, "the labels")])
    if isinstance(model.classes, str):
        files |= context.files([model.classes], "the list of classes")
    if model.tokenizer:
        tokenizer = find_source(f"hf:{model.tokenizer.removeprefix('hf:')}")
        if local := tokenizer.files():
            files |= context.checksums.of(local)
        else:
            commits[tokenizer.name] = tokenizer.commit(None) or ""
    libraries += context.source.data_libraries
    settings = model.model_dump(include=DATA_KEYS) | context.graph
    settings["postprocess"] = model.postprocess.model_dump(exclude_none=True)
    if model.preprocess:
        settings["preprocess_keys"] = sorted(model.preprocess.model_fields_set)
    settings |= {"has_metric": bool(model.metric), "sampling": context.params.dataset}
    return Key(settings, libraries, files, context.task_code, commits=commits)


DATASET = Stage(
    "dataset",
    "Turn the data into calibration and evaluation samples.",
    over=(MODEL,),
    reads={"export": EXPORT},
    also_reads=[CHECK],
    folder=MODELS / "dataset",
    key=_dataset_key,
    late_imports=("onnxruntime",),
)
CALIBRATION, EVALUATION = DATASET / "calibration", DATASET / "evaluation"
ITEMS = DATASET / "items"


def _prepare_key(context: "Context") -> Key:
    target, files = context.target, context.operators | context.plugins
    settings = context.graph | {"target": target, "max_host_share": context.model.max_host_share}
    return Key(settings, files=files, uses_gpu=bool(target.gpu))


PREPARE = Stage(
    "prepare",
    "Convert the graph for TensorRT, find its batch axes, and split it if need be.",
    over=(MODEL,),
    reads={"export": EXPORT, "check": CHECK, "calibration": CALIBRATION},
    folder=MODELS / "prepared",
    key=_prepare_key,
    late_imports=("onnxruntime", TENSORRT),
    needs=Needs.GPU,
    copies=8,
)

REFERENCE = Stage(
    "reference",
    "Compute the outputs that engines are compared with.",
    over=(MODEL,),
    reads={"export": EXPORT, "dataset": DATASET, "prepared": PREPARE},
    folder=MODELS / "reference",
    key=lambda context: Key(context.graph, files=context.operators, code=context.task_code),
    late_imports=("onnxruntime",),
)


def _score_key(context: "Context") -> Key | None:
    settings, metric = context.model.model_dump(include={"metric", "scores"}), context.model.metric
    return (
        Key(settings, (), context.code(metric), context.task_code)
        if any(settings.values())
        else None
    )


SCORE = Stage(
    "score",
    "Try your metric on the reference, and check `scores`. With neither it is idle.",
    over=(MODEL,),
    reads={"dataset": DATASET, "reference": REFERENCE},
    folder=MODELS / "score",
    key=_score_key,
    seconds=1,
)
