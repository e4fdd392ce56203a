"""The ways in which detectors lay out their outputs, and the boxes that those hold.

| Layout  | Outputs                                                           | Needs NMS |
| queries | logits [N, classes], and boxes [N, 4]; one more class means none  | no        |
| dense   | scores [N, classes], and boxes [N, 4]                             | yes       |
| yolov8  | [4 + classes, N]                                                  | yes       |
| yolov5  | [N, 5 + classes], where the fifth says if it is an object at all  | yes       |
| rows    | [N, 6]: a box, its score and its class                            | no        |
| lists   | boxes [N, 4], scores [N] and labels [N], and perhaps their count  | no        |
"""

from typing import NamedTuple

import numpy as np

from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.detection.settings import BoxTask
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


def detections(task: BoxTask, outputs: Arrays, size: tuple[int, int], min_score: float) -> Array:
    """Rows of four corners in the input's pixels, a score and a class, the best first."""
    options, (boxes, probabilities, labels, _) = task.options, candidates(task, outputs)
    if options.layout == "queries" and not task.metadata.no_object:  # A query may be two classes.
        most = task.metadata.most_boxes or min(len(boxes), MOST_BOXES)
        best = np.argsort(-probabilities, axis=None, kind="stable")[:most]
        rows, labels = np.divmod(best, probabilities.shape[1])
        boxes, scores = boxes[rows], probabilities[rows, labels]
    else:
        labels, scores = probabilities.argmax(1) if labels is None else labels, probabilities.max(1)
    kept = np.flatnonzero(scores.astype(np.float64) >= min_score)
    order = kept[np.argsort(-scores[kept], kind="stable")[:MOST_CANDIDATES]]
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
    if task.options.scores == "probabilities":
        return Candidates(boxes, scores[:, :-1] if found.no_object else scores)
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
