"""The ways in which detectors lay out their outputs, and the boxes that those hold.

| Layout  | Outputs                                                           | Needs NMS |
| queries | logits [N, classes], and boxes [N, 4]; one more class means none  | no        |
| dense   | scores [N, classes], and boxes [N, 4]                             | yes       |
| yolov8  | [4 + classes, N]                                                  | yes       |
| yolov5  | [N, 5 + classes], where the fifth says if it is an object at all  | yes       |
| rows    | [N, 6]: a box, its score and its class                            | no        |
| lists   | boxes [N, 4], scores [N] and labels [N], and perhaps their count  | no        |

A YOLO head may have further values after the scores. The other layouts may have an output of
keypoints or of masks, with one entry for each box. Queries that have masks need no boxes.
"""

from typing import NamedTuple

import numpy as np

from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.task import sigmoid, softmax

# Mean precision counts even unlikely boxes, so these are what detectors are scored with.
MIN_SCORE, MAX_IOU, MOST_BOXES = 0.001, 0.7, 300
SUPPRESSED = ("dense", "yolov8", "yolov5")
YOLO = ("yolov8", "yolov5", "rows")


class Candidates(NamedTuple):
    """Every box that a detector's outputs hold, with its scores."""

    boxes: Array
    """As the model gives them."""
    probabilities: Array
    """For each class. With `labels`, for that class alone."""
    labels: Array | None
    extras: Array
    """Any further values: keypoints, an angle, mask coefficients, or the number of a mask."""
    quality: Array | None = None
    """For queries with masks and no boxes: the factor in `probabilities` that rates the mask."""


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
    layout, found = task.options.layout, task.metadata
    if "boxes" not in task.preprocessing.outputs:
        return _mask_queries(task, outputs)
    head = task.output("boxes", outputs)
    squash = sigmoid if found.logits else np.asarray
    if layout in YOLO:
        head = head.reshape(head.shape[-2:])
        head = head.T if found.transposed else head
        if layout == "rows":
            return Candidates(head[:, :4], squash(head[:, 4:5]), np.rint(head[:, 5]), head[:, 6:])
        start = 5 if layout == "yolov5" else 4
        probabilities = squash(head[:, start : start + found.count])
        if layout == "yolov5":
            probabilities = probabilities * squash(head[:, 4:5])
        return Candidates(head[:, :4], probabilities, None, head[:, start + found.count :])
    boxes, scores = head.reshape(-1, 4), task.output("scores", outputs)
    extras = _extras(task, outputs, len(boxes))
    if layout == "lists":
        has_count = "count" in task.preprocessing.outputs
        real = slice(int(task.output("count", outputs).item()) if has_count else None)
        labels = task.output("labels", outputs).ravel()
        scores, extras = squash(scores.reshape(-1, 1)[real]), extras[real]
        return Candidates(boxes[real], scores, labels[real], extras)
    scores = scores.reshape(len(boxes), -1)
    probabilities = squash(scores) if layout == "dense" else _of_queries(task, scores)
    return Candidates(boxes, probabilities, None, extras)


def _of_queries(task: BoxTask, scores: Array) -> Array:
    """Each query's probability for each class."""
    found = task.metadata
    if task.options.scores != "probabilities":
        scores = softmax(scores) if found.no_object else sigmoid(scores)
    return scores[:, : found.count or None]


def _extras(task: BoxTask, outputs: Arrays, count: int) -> Array:
    if "keypoints" in task.preprocessing.outputs:
        return task.output("keypoints", outputs).reshape(count, task.metadata.extra)
    if "masks" in task.preprocessing.outputs:
        return np.arange(count, dtype=np.float32)[:, None]
    return np.zeros((count, 0), np.float32)


def _mask_queries(task: BoxTask, outputs: Arrays) -> Candidates:
    """As in MaskFormer. A mask's quality is the mean probability of its own pixels."""
    scores = task.output("scores", outputs)
    scores = scores.reshape(scores.shape[-2:])
    if "quality" in task.preprocessing.outputs:
        quality = task.output("quality", outputs).reshape(-1, 1)
    else:
        logits = task.output("masks", outputs).reshape(len(scores), -1)
        inside = logits > 0
        total = (inside / (1 + np.exp(-abs(logits)))).sum(1, keepdims=True)
        quality = total / (inside.sum(1, keepdims=True) + 1e-6)
    whole = np.tile(np.array([0, 0, 1, 1], np.float32), (len(scores), 1))
    extras = _extras(task, outputs, len(scores))
    return Candidates(whole, _of_queries(task, scores) * quality, None, extras, quality)
