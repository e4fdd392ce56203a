"""Boxes and polygons, as label files write them and as they overlap."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Array

SLACK = 0.01
"""Labelling tools round, so a share of the image may lie this far outside 0 to 1."""


def box_overlaps(first: Array, second: Array) -> Array:
    """The IoU of boxes, pair by pair. Each row starts with four corners."""
    sides = np.minimum(first[..., 2:4], second[..., 2:4]) - np.maximum(
        first[..., :2], second[..., :2]
    )
    shared = sides.clip(0).prod(-1)
    areas = [(each[..., 2:4] - each[..., :2]).prod(-1) for each in (first, second)]
    return shared / (areas[0] + areas[1] - shared).clip(1e-30)


def bounds(points: Array) -> list[float]:
    """The corners of the upright box around some points."""
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def yolo_box(values: Sequence[float], size: tuple[int, int]) -> list[float]:
    """Corners in an image's pixels, from a centre and a size in shares of it."""
    check_shares(values, "the box")
    centre, sides = np.reshape(values, (2, 2))
    return (np.stack([centre - sides / 2, centre + sides / 2]) * size).ravel().tolist()


def yolo_polygon(values: Sequence[float], size: tuple[int, int]) -> Array:
    """Points in an image's pixels. They may pass its edge, as a rotated box's corners do."""
    points = np.reshape(values, (-1, 2))
    low, high = points.min(0), points.max(0)
    check_shares([*(low + high) / 2, *(high - low).clip(max=1)], "the polygon")
    return points * size


def coco_polygons(polygons: list[Any]) -> list[Array]:
    """The points of each polygon in a `segmentation`. Some tools write one with no outer list."""
    with explained("cannot read its polygons.", "Give x and y of three points or more for each."):
        nested = polygons if isinstance(polygons[0], list) else [polygons]
        found = [np.asarray_chkfinite(each, float).reshape(-1, 2) for each in nested]
        if not (found := [each for each in found if len(each) > 2]):
            raise ValueError("none has an area")
    return found


def check_shares(values: Sequence[float], what: str) -> None:
    """Refuse values that are no shares of an image's sides."""
    if not all(-SLACK <= value <= 1 + SLACK for value in values):
        raise TrtforgeError(
            f"{what} has values outside 0 to 1.",
            "Give them as shares of the image's width and height, not in pixels.",
        )
