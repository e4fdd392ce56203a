"""From a detector's outputs to its objects: `select` some candidates, and `suppress` repeats.

Both give rows, the best first. A row has four corners in the input's pixels, a score, a class, and
then any further values. The task's `in_image` and `entries` make an answer of the rows.
"""

from typing import Any, NamedTuple

import numpy as np

from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.detection import layouts
from trtforge.tasks.detection.layouts import MAX_IOU, MOST_BOXES, SUPPRESSED
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.modalities.images import Frame

MOST_CANDIDATES = 30_000
BLOCK = 256
"""So many candidates are compared with each other at once."""


class Objects(NamedTuple):
    """What a model found in an image. The rows are in the image's own pixels."""

    rows: Array
    scored: Array
    """The rows that the scores count.

    In these a candidate may be a box of several classes, and may reach past the image's edge.
    """
    frame: Frame
    planes: Array | None = None
    """What any masks are made from: prototypes, or a mask for each candidate."""


class UncutFrame(Frame):
    """A frame that does not cut boxes and keypoints at the image's edge."""

    def in_image(self, boxes: Array) -> Array:
        """Corners in the input's pixels, as corners in the image's."""
        return self.points_in_image(boxes.reshape(-1, 2)).reshape(boxes.shape)


def select(
    task: BoxTask,
    outputs: Arrays,
    size: tuple[int, int],
    min_score: float,
    every_class: bool = False,
) -> Array:
    """The candidates that score at least `min_score`, for an input of this width and height.

    With `every_class`, a candidate gives a row for each such class, and not only for its best.
    """
    boxes, probabilities, labels, extras, quality = layouts.candidates(task, outputs)
    least = np.float64(max(min_score, task.metadata.least_score))
    if task.options.layout == "queries" and (quality is not None or not task.metadata.no_object):
        ranks = probabilities if quality is None else probabilities / quality.clip(1e-12)
        most = task.metadata.most_boxes or min(len(boxes), MOST_BOXES)
        best = np.argsort(-ranks, axis=None, kind="stable")[:most]  # A query may be two classes.
        rows, columns = np.divmod(best[probabilities.ravel()[best] >= least], ranks.shape[1])
    else:
        rows = np.flatnonzero(probabilities.max(1, initial=-1) >= least)
        if every_class:
            among, columns = np.nonzero(probabilities[rows] >= least)
            rows = rows[among]
        else:
            columns = probabilities[rows].argmax(1)
    scores = probabilities[rows, columns]
    order = np.argsort(-scores, kind="stable")[:MOST_CANDIDATES]
    order = order[scores[order] > 0]  # A list of a fixed length is filled up with zeros.
    rows, classes = rows[order], columns[order] if labels is None else labels[rows[order]]
    corners = layouts.corners(task, boxes[rows], size)
    return np.column_stack([corners, scores[order], classes, extras[rows, : _width(task)]])


def suppress(task: BoxTask, rows: Array) -> Array:
    """Without each row that overlaps a better one of its class by more than `max_iou` (NMS)."""
    if task.options.layout not in SUPPRESSED:
        return rows
    most, kept = task.metadata.most_boxes or MOST_BOXES, rows[:0]
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        stays: Any = ~_beats(task, kept, block).any(0)
        if task.suppresses_greedily:
            block = block[stays]
            stays = _greedy(np.triu(_beats(task, block, block), 1))
        else:
            places = np.flatnonzero(stays)
            is_better = np.arange(start + len(block))[:, None] < start + places
            beats = _beats(task, rows[: start + BLOCK], block[places])
            stays[places] = ~(beats & is_better).any(0)
        kept = np.concatenate([kept, block[stays]])
        if len(kept) >= most:
            break
    return kept[:most]


def _width(task: BoxTask) -> int | None:
    """How many of a candidate's further values its row holds. None is all."""
    return None if task.part else 0


def _beats(task: BoxTask, better: Array, worse: Array) -> Array:
    """For each pair of rows, whether they overlap too much for both to stay."""
    are_rivals = (better[:, 5, None] == worse[:, 5]) | task.metadata.suppresses_any_class
    first, second = np.nonzero(are_rivals)
    limit = MAX_IOU if task.options.max_iou is None else task.options.max_iou
    are_rivals[first, second] = task.overlaps(better[first, :7], worse[second, :7]) > limit
    return are_rivals


def _greedy(beats: Array) -> Array:
    """Which rows stay if each is dropped only by one that stays. A round settles at least one."""
    stays: Any = np.ones(len(beats), bool)
    while not np.array_equal(stays, settled := ~beats[stays].any(0)):
        stays = settled
    return stays
