"""How far an image's masks overlap its true ones, as COCO and as Ultralytics measure that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from faster_coco_eval import mask as coco
from PIL import Image, ImageDraw

from trtforge.core.tensors import Array
from trtforge.tasks.detection.decoding import Objects
from trtforge.tasks.instances import masks
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.modalities.linear_resize import resize_linear

Labels = Sequence[Mapping[str, Any]]


def as_run_lengths(segmentation: Any, size: tuple[int, int]) -> dict[str, Any]:
    """Any form of COCO's `segmentation`, for an image of this width and height."""
    found = coco.segmToRle(segmentation, *size)
    counts = found["counts"]
    return {
        "size": [*found["size"]],
        "counts": counts if isinstance(counts, str) else counts.decode(),
    }


def in_image(
    found: Objects, labels: Labels, mask_of: Callable[[Array], Any], are_cut: bool
) -> Array:
    """COCO's: the IoU of each scored row's mask with each label's, in the image's own pixels.

    A mask is made only if it could match: its class has a label, and if masks `are_cut` to their
    boxes, one that its box touches.
    """
    rows, overlaps = found.scored, np.zeros((len(found.scored), len(labels)))
    true = [e.get("mask") or as_run_lengths([e["polygon"]], found.frame.image) for e in labels]
    could_match = rows[:, 5, None] == [each["class"] for each in labels]
    if are_cut and labels:
        corner, sides = np.split(np.reshape(coco.toBbox(true), (-1, 4)), 2, 1)
        could_match &= ((rows[:, None, :2] < corner + sides) & (rows[:, None, 2:4] > corner)).all(2)
    if (wanted := could_match.any(1)).any():
        crowds = [int(each["crowd"]) for each in labels]
        overlaps[wanted] = coco.iou(list(map(mask_of, rows[wanted])), true, crowds)
    return overlaps


def on_grid(found: Objects, labels: Labels) -> Array:
    """Ultralytics': on the prototypes' grid, where a smaller true mask hides part of a larger."""
    assert found.planes is not None
    rows, frame, grid = found.scored, found.frame, found.planes.shape[1:]
    true = np.array([_polygon_on_grid(each["polygon"], frame, grid).ravel() for each in labels])
    taken = np.zeros(true.shape[1], bool)
    for at in np.argsort(true.sum(1), kind="stable"):
        true[at], taken = true[at] & ~taken, taken | true[at]
    logits = rows[:, 6:].astype(np.float32) @ found.planes.reshape(len(found.planes), -1)
    boxes = _in_input(rows[:, :4].reshape(-1, 2), frame).reshape(-1, 4)
    ours = (logits > 0) & masks.cells_in(boxes, grid, frame.input).reshape(logits.shape)
    shared = ours[:, taken].astype(np.float32) @ true[:, taken].T.astype(np.float32)
    return shared / (ours.sum(1)[:, None] + true.sum(1) - shared).clip(1)


def _polygon_on_grid(polygon: Sequence[float], frame: Frame, grid: tuple[int, ...]) -> Array:
    canvas = Image.new("L", frame.input)
    points = np.floor(_in_input(np.reshape(polygon, (-1, 2)), frame))
    ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), 1, 1)
    return resize_linear(np.asarray(canvas)[..., None], (grid[1], grid[0]))[..., 0] > 0


def _in_input(points: Array, frame: Frame) -> Array:
    return points * np.divide(frame.size, frame.image) + frame.corner
