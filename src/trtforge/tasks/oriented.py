"""Objects in an image as rotated boxes, which overlap by ProbIoU, as in Ultralytics.

A row holds the corners that its box would have upright, and last the angle by which the box is
turned about its centre: in radians, and clockwise on the screen.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection import Detection, Entry, Ink, geometry, layouts
from trtforge.tasks.detection.decoding import Objects
from trtforge.tasks.detection.pairs import LEAST_MOVE
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.drawing import draw_box, pen_scale
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.task import Answer, Scale, Used

SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
"""Where each corner lies along a box's width and along its height."""
TINY = 1e-7


class OrientedDetection(Detection):
    """Reads a YOLO head that has one value after each box's scores, which is its angle."""

    heads = {}
    scales = {"map": Scale(0.01)}
    part, suppresses_greedily, values_beside_classes = "angles", False, (5, 6)

    def overlaps(self, first: Array, second: Array) -> Array:
        """ProbIoU."""
        return probiou(first, second)

    def in_image(self, rows: Array, frame: Frame) -> Array:
        """A box may pass the image's edge, since it would not be a rectangle if it were cut."""
        centres = frame.points_in_image((rows[:, :2] + rows[:, 2:4]) / 2)
        sides, angles = rows[:, 2:4] - rows[:, :2], rows[:, 6]
        scale = np.divide(frame.image, frame.size)
        if self.preprocessing.image and self.preprocessing.image.resize != "stretch":
            sides = sides * scale
        else:  # Stretching skews a box. This is the rectangle on its first side with its area.
            along = np.column_stack([np.cos(angles), np.sin(angles)]) * scale
            growth = np.hypot(*along.T)
            sides = sides * np.column_stack([growth, scale.prod() / growth])
            angles = np.arctan2(along[:, 1], along[:, 0])
        return np.column_stack([centres - sides / 2, centres + sides / 2, rows[:, 4:6], angles])

    def entries(self, rows: Array, found: Objects) -> list[dict[str, Any]]:
        """Each has its four corners, in order around the box."""
        corners = rotated_corners(rows[:, :4], rows[:, 6]).tolist()
        return [
            {"label": self.class_name(int(number)), "score": score, "corners": own}
            for (score, number), own in zip(rows[:, 4:6].tolist(), corners, strict=True)
        ]

    def gpu_postprocessor(self) -> Any:
        """As `Task` says."""
        from trtforge.tasks.gpu.boxes import OrientedPostprocessor

        return OrientedPostprocessor

    def find_parts(self, outputs: Arrays, classes: int | None) -> None:
        """The angle is the head's last value."""
        self.metadata.extra = 1

    def settle(self, data: TaskData, items: Sequence[Item], labels: Any) -> None:
        """Also refuse outputs that hold no angles, or that hold them in degrees."""
        super().settle(data, items, labels)
        outputs = data.run(items[0].value)
        if self.options.layout not in layouts.YOLO:
            raise self.misfit("no one output holds each box with its scores and angle", outputs)
        is_stated = self.metadata.beside_boxes is not None
        if not is_stated and (abs(layouts.candidates(self, outputs).extras) > 2 * np.pi).any():
            raise self.misfit("the last value of its boxes is no angle in radians", outputs)

    def coco_fields(self, annotation: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """The smallest rectangle around its polygons. A crowd's is its upright box."""
        polygons = annotation.get("segmentation")
        if polygons and isinstance(polygons, list):
            points = np.concatenate(geometry.coco_polygons(polygons))
        elif annotation.get("iscrowd"):
            left, top, width, height = map(float, annotation["bbox"])
            points = (SIGNS + 1) / 2 * [width, height] + [left, top]
        else:
            raise TrtforgeError("it has no corners.", "Give them as a polygon in `segmentation`.")
        return {"corners": _smallest_rectangle(points).tolist()}

    def yolo_fields(self, values: Sequence[float], size: tuple[int, int]) -> dict[str, Any]:
        """The smallest rectangle around its corners."""
        if len(values) < 6 or len(values) % 2:
            raise TrtforgeError(
                "this is no rotated box.", "Write: class, and then x and y of each of four corners."
            )
        corners = _smallest_rectangle(geometry.yolo_polygon(values, size))
        return {"box": geometry.bounds(corners), "corners": corners.tolist()}

    def points(self, boxes: Array, extras: Array, size: tuple[int, int]) -> Array:
        """The corners as they are turned."""
        return rotated_corners(boxes, extras[:, 0])

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Angles are compared as directions, since an angle near zero has no relative error."""
        pairs = self.pairs(actual, expected)
        ours, theirs = (np.hstack([np.cos(each), np.sin(each)]) for each in pairs.extras())
        return pairs.used() | {f"{self.preprocessing.outputs['boxes']}#angles": (ours, theirs)}

    def label_fields(self, row: Array, found: Objects) -> dict[str, Any]:
        """Its corners."""
        return {"corners": rotated_corners(row[None, :4], row[6:7])[0].tolist()}

    def tally(self, answer: Answer, label: Any) -> Any:
        """The image's matches, by ProbIoU."""
        from trtforge.tasks.detection.precision import match

        true = _as_rows(np.reshape([each["corners"] for each in label], (-1, 4, 2)))
        overlaps = probiou(answer.scored[:, None], true)
        return {"map": match(answer.scored, label, self.most_scored(label), overlaps)}

    def draw_entry(
        self, image: Image.Image, entry: Entry, scale: float, ink: Ink, caption: str, width: int
    ) -> None:
        """Its outline, with the caption at its highest corner."""
        corners = np.multiply(entry["corners"], scale)
        thickness = max(1, round(width * pen_scale(image)))
        path = [tuple(point) for point in corners[[0, 1, 2, 3, 0, 1]].tolist()]
        ImageDraw.Draw(image).line(path, ink, thickness, joint="curve")
        draw_box(image, np.tile(corners[corners[:, 1].argmin()], 2), ink, caption, 1)

    def has_changed(self, before: Array, expected: Objects, after: Array, actual: Objects) -> bool:
        """Whether it has turned."""
        return bool(abs(np.sin(after[6] - before[6])) > 2 * LEAST_MOVE)


def rotated_corners(boxes: Array, angles: Array) -> Array:
    """`[N, 4, 2]`, from the corners of upright boxes and the angles by which they are turned."""
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)
    return centres[:, None] + (SIGNS * halves[:, None]) @ axes


def probiou(first: Array, second: Array) -> Array:
    """The overlap of rows, pair by pair: 1 less the Hellinger distance of their Gaussians."""
    (centre, *own, area), (other_centre, *other, other_area) = map(_gaussian, (first, second))
    xx, yy, xy = (a + b for a, b in zip(own, other, strict=True))
    x, y = np.moveaxis(centre - other_centre, -1, 0)
    determinant = (xx * yy - xy**2).clip(TINY)
    apart = (yy * x**2 + xx * y**2 - 2 * xy * x * y) / determinant / 4
    unlike = np.log(determinant / (area * other_area / 36 + TINY)) / 2
    return 1 - np.sqrt(1 - np.exp(-(apart + unlike).clip(0)))


def _gaussian(rows: Array) -> tuple[Array, Array, Array, Array, Array]:
    """The centre of each box, the variances and the covariance of its points, and its area."""
    sides = rows[..., 2:4] - rows[..., :2]
    along, across = np.moveaxis(sides**2 / 12, -1, 0)
    cos, sin = np.cos(rows[..., 6]), np.sin(rows[..., 6])
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    centres = rows[..., :2] + sides / 2
    return centres, xx, yy, (along - across) * cos * sin, abs(sides.prod(-1))


def _as_rows(corners: Array) -> Array:
    """The reverse of `rotated_corners`, as rows that have no score or class."""
    along, across = corners[:, 0] - corners[:, 3], corners[:, 0] - corners[:, 1]
    centres, halves = (
        corners.mean(1),
        np.column_stack([np.hypot(*along.T), np.hypot(*across.T)]) / 2,
    )
    angles = np.arctan2(along[:, 1], along[:, 0])
    return np.column_stack([centres - halves, centres + halves, 0 * halves, angles])


def _smallest_rectangle(points: Array) -> Array:
    """Its corners. One of its sides lies along a line through two of the outermost points."""
    if len(points) > 4:
        from scipy.spatial import ConvexHull

        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    steps = np.concatenate([points - np.roll(points, shift, 0) for shift in (1, 2)])
    angles = np.arctan2(steps[:, 1], steps[:, 0])
    axes = np.stack([np.cos(angles), np.sin(angles), -np.sin(angles), np.cos(angles)], 1)
    turned = axes.reshape(-1, 2, 2) @ points.T
    best = np.ptp(turned, axis=2).prod(1).argmin()
    low, high = turned[best].min(1), turned[best].max(1)
    return ((low + high) / 2 + SIGNS * (high - low) / 2) @ axes[best].reshape(2, 2)
