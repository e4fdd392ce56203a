"""The ways in which detectors lay out their outputs, and the boxes that those hold.

| Layout  | Outputs                                                           | Needs NMS |
| queries | logits [N, classes], and boxes [N, 4]; one more class means none  | no        |
| dense   | scores [N, classes], and boxes [N, 4]                             | yes       |
| yolov8  | [4 + classes, N]                                                  | yes       |
| yolov5  | [N, 5 + classes], where the fifth says if it is an object at all  | yes       |
| rows    | [N, 6]: a box, its score and its class                            | no        |
| lists   | boxes [N, 4], scores [N] and labels [N], and perhaps their count  | no        |
"""

from typing import Any, NamedTuple

import numpy as np

from trtforge.core.config.data import IMAGENET
from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection.settings import BoxTask, Layout
from trtforge.tasks.task import sigmoid, softmax

# Mean precision counts even unlikely boxes, so these are what detectors are scored with.
MIN_SCORE, MAX_IOU, MOST_BOXES = 0.001, 0.7, 300
MOST_CANDIDATES = 30_000
SUPPRESSED = ("dense", "yolov8", "yolov5")
YOLO = ("yolov8", "yolov5", "rows")


class Candidates(NamedTuple):
    """Every box that a detector's outputs hold, with its scores."""

    boxes: Array
    """As the model gives them."""
    probabilities: Array
    """For each class. With `labels`, for that class alone."""
    labels: Array | None = None
    extras: Array | None = None
    """Any further columns of a YOLO head, such as keypoints or mask coefficients."""


def detections(task: BoxTask, outputs: Arrays, size: tuple[int, int]) -> Array:
    """Rows of four corners in the input's pixels, a score and a class, the best first."""
    options, (boxes, probabilities, labels, _) = task.options, candidates(task, outputs)
    if options.layout == "queries" and not task.metadata.no_object:  # A query may be two classes.
        most = task.metadata.most_boxes or min(len(boxes), MOST_BOXES)
        best = np.argsort(-probabilities, axis=None, kind="stable")[:most]
        rows, labels = np.divmod(best, probabilities.shape[1])
        boxes, scores = boxes[rows], probabilities[rows, labels]
    else:
        labels, scores = probabilities.argmax(1) if labels is None else labels, probabilities.max(1)
    order = np.argsort(-scores, kind="stable")[:MOST_CANDIDATES]
    order = order[scores[order] >= (MIN_SCORE if options.min_score is None else options.min_score)]
    found = np.column_stack([corners(task, boxes[order], size), scores[order], labels[order]])
    if options.layout in SUPPRESSED:
        found = _suppressed(found, MAX_IOU if options.max_iou is None else options.max_iou)
    return found


def corners(task: BoxTask, boxes: Array, size: tuple[int, int]) -> Array:
    """The model's boxes as left, top, right and bottom, in the pixels of an input of this size."""
    options, (first, second) = task.options, np.split(boxes.astype(np.float64), 2, 1)
    found = np.hstack(
        {
            "xyxy": (first, second),
            "yxyx": (first[:, ::-1], second[:, ::-1]),
            "xywh": (first, first + second),
            "cxcywh": (first - second / 2, first + second / 2),
        }[options.box_format or "xyxy"]
    )
    return found * np.tile(size, 2) if options.box_units == "fractions" else found


def inspect(task: BoxTask, data: TaskData, image: Any, labelled_classes: int | None) -> None:
    """Fill in what `postprocess` leaves open, from the outputs for one image."""
    options, given = task.options, task.options.model_dump(exclude_none=True)
    outputs = data.run(image)
    options.layout = _find_outputs(
        task, outputs, len(task.preprocessing.classes) or labelled_classes
    )
    if options.max_iou is not None and options.layout not in SUPPRESSED:
        raise TrtforgeError(
            f"postprocess.max_iou has no effect: the layout {options.layout} needs no NMS.",
            "Remove it.",
        )
    pixels = IMAGENET.model_dump(include={"mean", "std"}) if options.layout == "queries" else {}
    resize = "letterbox" if options.layout in YOLO else "stretch"
    data.guess_preprocess(**{"resize": resize, "mean": [0], "std": [1]} | pixels)
    task.metadata.logits = False
    boxes, probabilities, *_ = candidates(task, data.run(image))
    if probabilities.size and not 0 <= probabilities.min() <= probabilities.max() <= 1:
        task.metadata.logits = True
        data.note("The model's scores lie outside 0 to 1, so they went through a sigmoid.")
    centred = options.layout in ("queries", "yolov8", "yolov5")
    is_small = boxes.size and np.abs(boxes).max() <= 2
    options.box_format = options.box_format or ("cxcywh" if centred else "xyxy")
    options.box_units = options.box_units or ("fractions" if is_small else "pixels")
    guessed = options.model_dump(include={"layout", "box_format", "box_units"} - {*given})
    if guessed and [*outputs] != ["logits", "pred_boxes"]:
        keys = ", ".join(f"{key}: {value}" for key, value in guessed.items())
        data.note(f"The outputs were read as `postprocess: {{{keys}}}`.")


def _find_outputs(task: BoxTask, outputs: Arrays, classes: int | None) -> Layout:
    layout, found = task.options.layout, task.metadata
    four = [a for a in outputs.values() if is_float(a.dtype) and a.ndim > 1 and a.shape[-1] == 4]
    if layout in YOLO or (layout is None and not (four and len(outputs) > 1)):
        head = task.find(
            "boxes", outputs, lambda a: is_float(a.dtype) and a.ndim in (2, 3), ["out"]
        )
        return _yolo_layout(task, head.reshape(head.shape[-2:]), classes, outputs)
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
    layout = layout or ("queries" if is_logits else "dense")
    found.no_object = layout == "queries" and scores.shape[-1] == (classes or 0) + 1
    found.count = scores.shape[-1] - found.no_object
    if layout == "queries" and not classes:
        raise TrtforgeError(
            "the model's last logit may be a class, or may mean no object.",
            "List its classes under `classes`.",
        )
    if task.preprocessing.classes and len(task.preprocessing.classes) != found.count:
        raise task.misfit(f"{len(task.preprocessing.classes)} classes are named", outputs)
    return layout


def _yolo_layout(task: BoxTask, head: Array, classes: int | None, outputs: Arrays) -> Layout:
    layout, found = task.options.layout, task.metadata
    is_rows = head.shape[1] == 6 and np.array_equal(head[:, 5], np.rint(head[:, 5]))
    if layout == "rows" or (layout is None and is_rows):
        if head.shape[1] < 6:
            raise task.misfit("a row holds fewer than six values", outputs)
        return "rows"
    suits = [classes is not None and size - classes in (4, 5) for size in head.shape]
    is_wide = head.shape[0] < head.shape[1] or (
        head.shape[0] == head.shape[1] and layout == "yolov8"
    )
    found.transposed = suits[0] if sum(suits) == 1 else is_wide
    width = head.shape[0 if found.transposed else 1]
    if layout is None and classes and width - classes in (4, 5):
        layout = "yolov8" if width - classes == 4 else "yolov5"
    layout = layout or ("yolov8" if found.transposed else "yolov5")
    room = width - (5 if layout == "yolov5" else 4)
    found.count = (
        len(task.preprocessing.classes) or room
    )  # Any more are key points or mask weights.
    if not 0 < found.count <= room:
        raise task.misfit(f"its head has no room for {found.count} classes", outputs)
    return layout


def candidates(task: BoxTask, outputs: Arrays) -> Candidates:
    """Every box that the outputs hold, before any is dropped or suppressed."""
    layout, found, head = task.options.layout, task.metadata, task.output("boxes", outputs)
    squash = sigmoid if found.logits else np.asarray
    if layout in YOLO:
        head = head.reshape(head.shape[-2:])
        head = head.T if found.transposed else head
        if layout == "rows":
            return Candidates(head[:, :4], squash(head[:, 4:5]), np.rint(head[:, 5]), head[:, 6:])
        start = 5 if layout == "yolov5" else 4
        probabilities = squash(head[:, start : start + found.count])
        probabilities = probabilities * squash(head[:, 4:start]).prod(1, keepdims=True)
        return Candidates(head[:, :4], probabilities, None, head[:, start + found.count :])
    boxes, scores = head.reshape(-1, 4), task.output("scores", outputs)
    if layout == "lists":
        has_count = "count" in task.preprocessing.outputs
        real = slice(int(task.output("count", outputs).item()) if has_count else None)
        labels = task.output("labels", outputs).ravel()
        return Candidates(boxes[real], squash(scores.reshape(-1, 1)[real]), labels[real])
    scores = scores.reshape(len(boxes), -1)
    if layout == "dense":
        return Candidates(boxes, squash(scores))
    return Candidates(boxes, softmax(scores)[:, :-1] if found.no_object else sigmoid(scores))


def _suppressed(rows: Array, max_iou: float) -> Array:
    """Without each box that overlaps a better one of its class by more than this."""
    areas, kept, left = (
        np.prod(rows[:, 2:4] - rows[:, :2], 1),
        list[int](),
        np.ones(len(rows), bool),
    )
    while len(kept) < MOST_BOXES and left.any():
        kept.append(at := int(left.argmax()))
        left[at] = False
        rivals = np.flatnonzero(left & (rows[:, 5] == rows[at, 5]))
        best, others = rows[at], rows[rivals]
        sides = np.minimum(best[2:4], others[:, 2:4]) - np.maximum(best[:2], others[:, :2])
        shared = sides.clip(0).prod(1)
        left[rivals] = shared <= max_iou * (areas[at] + areas[rivals] - shared).clip(0)
    return rows[kept]
