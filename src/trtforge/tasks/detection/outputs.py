"""Which of a detector's outputs holds what, as far as their shapes and names show."""

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.detection.layouts import YOLO
from trtforge.tasks.detection.settings import BoxTask, Layout


def find_outputs(task: BoxTask, outputs: Arrays, classes: int | None) -> Layout:
    """Record the outputs, and return the usual layout for their shapes.

    `classes` is how many the model or else the labels name.
    """
    layout, found = task.options.layout, task.metadata
    parts = task.preprocessing.outputs.values()
    is_rf_detr = {"dets", "labels"} <= outputs.keys() and outputs["labels"].ndim == 3
    outputs = {name: array for name, array in outputs.items() if name not in parts}
    four = [a for a in outputs.values() if is_float(a.dtype) and a.ndim > 1 and a.shape[-1] == 4]
    if layout in YOLO or (layout is None and not (four and len(outputs) > 1)):
        head = task.find(
            "boxes", outputs, lambda a: is_float(a.dtype) and a.ndim in (2, 3), ["out"]
        )
        return _head_layout(task, head.shape[-2:], classes, outputs)
    boxes = task.find("boxes", outputs, lambda a: any(a is each for each in four), ["box"])
    count = boxes.size // 4

    def is_list(array: Array) -> bool:
        return array.size == count and array.ndim > 0

    if layout == "lists" or (layout is None and sum(map(is_list, outputs.values())) > 1):

        def is_score(array: Array) -> bool:
            return is_list(array) and is_float(array.dtype)

        task.find("scores", outputs, is_score, ["score", "conf"])
        task.find("labels", outputs, is_list, ["label", "class"])
        if any(name.lower().startswith("num") for name in outputs):
            task.find("count", outputs, lambda a: a.size == 1, ["num"])
        return "lists"
    scores = task.find(
        "scores", outputs, lambda a: is_float(a.dtype) and a.shape[-2:-1] == (count,), ["logit"]
    )
    is_logits = "logit" in task.preprocessing.outputs["scores"].lower()
    layout = layout or ("queries" if is_logits or is_rf_detr else "dense")
    has_one_more = layout == "queries" and scores.shape[-1] == (classes or 0) + 1
    # RF-DETR has a logit more than it has classes, and yet takes no softmax.
    found.takes_sigmoid |= is_rf_detr
    found.no_object = has_one_more and not found.takes_sigmoid
    found.count = scores.shape[-1] - has_one_more
    if layout == "queries" and not (classes or found.takes_sigmoid):
        raise unknown_last_logit()
    if task.preprocessing.classes and len(task.preprocessing.classes) != found.count:
        raise task.misfit(f"{len(task.preprocessing.classes)} classes are named", outputs)
    return layout


def unknown_last_logit() -> TrtforgeError:
    """The error for a model with queries whose number of classes is not known."""
    return TrtforgeError(
        "the model's last logit may be a class, or may mean no object.",
        "List its classes under `classes`.",
    )


def _head_layout(
    task: BoxTask, shape: tuple[int, ...], classes: int | None, outputs: Arrays
) -> Layout:
    layout = task.options.layout
    if layout == "rows":
        if shape[1] < (least := 6 + task.metadata.extra):
            raise task.misfit(f"a row holds fewer than {least} values", outputs)
        return layout
    suits = [
        classes is not None and size - classes - task.metadata.extra in (4, 5) for size in shape
    ]
    is_wide = shape[0] < shape[1] or (shape[0] == shape[1] and layout == "yolov8")
    task.metadata.transposed = suits[0] if sum(suits) == 1 else is_wide
    return layout or ("yolov8" if task.metadata.transposed else "yolov5")
