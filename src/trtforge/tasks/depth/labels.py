"""Depth maps as labels, and what they show of a model's values."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.inputs import existing_file
from trtforge.core.tensors import Array
from trtforge.tasks.data import TaskData
from trtforge.tasks.depth.scores import DepthType
from trtforge.tasks.readers.label_images import check_size, one_plane, open_label

SUFFIXES = {".npy", ".png", ".tif", ".tiff", ".pgm", ".pfm"}
USUAL_SCALES = (1, 256, 1000, 5000)
"""What labels hold for a metre: metres, KITTI's unit, millimetres, and TUM's unit."""
NEAR = 1.5
"""A metric model's depths are within this factor of the labels', as a median."""
WAY_OUT = "Save the depths themselves, in a 16-bit PNG or with numpy.save."


def open_depths(file: Path, size: tuple[int, int], data: TaskData) -> Array:
    """The depths of an image of this width and height, with 0 where none was measured."""
    if file.suffix.lower() == ".npy":
        with explained(f"cannot read the depth map {file}.", WAY_OUT):
            stored = np.load(existing_file(file, "a depth map"), "r", allow_pickle=False)
            sides = [side for side in stored.shape if side > 1]
        if stored.ndim < 2 or len(sides) > 2 or stored.dtype.kind not in "fiu":
            raise TrtforgeError(
                f"{file} holds {stored.dtype} {list(stored.shape)}.",
                "Save one number for each pixel, as [height, width].",
            )
        depths = stored if stored.ndim == 2 else np.atleast_2d(stored.squeeze())
        check_size(file, depths.shape[::-1], size)
    else:
        depths = open_label(file, size, data, "depth map", reads_palette=True)
        if (depths := one_plane(depths)) is None:
            raise TrtforgeError(f"{file} holds colours, which are no depths.", WAY_OUT)
    with np.errstate(over="ignore"):
        depths = np.array(depths, np.float32)
    return np.where(np.isfinite(depths) & (depths > 0), depths, 0)


def check_one_format(files: Iterable[Path]) -> None:
    """Refuse a mix, such as PNG files in millimetres beside arrays in metres."""
    by_format = {file.suffix.lower().replace(".tiff", ".tif"): file for file in files}
    if len(by_format) > 1:
        first, second, *_ = by_format.values()
        raise TrtforgeError(
            f"{first} and {second} are of two formats, so their depths may be in two units.",
            "Save all the depth maps in one way.",
        )


def settle(
    pairs: Sequence[tuple[Array, Array]],
    kind: DepthType | None,
    scale: float | None,
    may_be_metric: bool,
) -> tuple[DepthType, float]:
    """The type of a model's depth and the scale of its labels, where those are not given.

    `pairs` are the model's values and the label's, for some images.
    """
    pairs = [(ours[truth > 0], truth[truth > 0]) for ours, truth in pairs if truth.any()]
    ratios = [np.median(ours) / np.median(truth) for ours, truth in pairs]
    ratio = float(np.median(ratios)) if pairs else 0
    scales = [scale] if scale else USUAL_SCALES
    fitting = [each for each in scales if 1 / NEAR < ratio * each < NEAR]
    if kind is None:
        if sum(_correlation(*pair) for pair in pairs) < 0:
            kind = "inverse"
        else:
            kind = "metric" if fitting and may_be_metric else "relative"
    if kind != "metric":
        return kind, scale or 1
    if not (scale or fitting) and ratio > 0:
        raise TrtforgeError(
            f"the model gives metric depth, and the labels hold {1 / ratio:.3g} times its values, "
            "which is no usual unit.",
            "Set what a label holds for a depth of 1, such as `postprocess: {depth_scale: 1000}`. "
            "Or set `postprocess: {depth_type: relative}`.",
        )
    return kind, scale or next(iter(fitting), 1)


def _correlation(ours: Array, truth: Array) -> float:
    a, b = (each.astype(np.float64) - each.mean() for each in (ours, truth))
    return float(a @ b / (math.sqrt((a @ a) * (b @ b)) or 1))
