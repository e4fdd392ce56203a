"""A model's output, read at the pixels of the image that it is for."""

from typing import Literal

import numpy as np

from trtforge.core.tensors import Array
from trtforge.tasks.modalities.images import Frame

Interpolation = Literal["bilinear", "bicubic"]
CUBIC = -0.75
"""The bicubic kernel's free parameter, as PyTorch and OpenCV set it."""


def positions(frame: Frame, axis: int, size: int) -> Array:
    """Where the centres of the image's pixels lie in an output of this size. Axis 0 is x."""
    centres = (np.arange(frame.image[axis]) + 0.5) * frame.size[axis] / frame.image[axis]
    return (centres + frame.corner[axis]) * size / frame.input[axis] - 0.5


def resampled(
    values: Array, across: Array, down: Array, interpolation: Interpolation = "bilinear"
) -> Array:
    """Values `[height, width, ...]` at the points of a grid, whose lines lie at rising positions.

    Edges repeat and nothing is antialiased, as in PyTorch's `interpolate`.
    """
    top = min(max(0, int(down[0]) - 1), len(values) - 1)
    rows = values[top : int(down[-1]) + 3]
    columns = _along_rows(rows.swapaxes(0, 1), across, interpolation)
    return _along_rows(columns.swapaxes(0, 1), down - top, interpolation)


def _along_rows(values: Array, places: Array, interpolation: Interpolation) -> Array:
    if np.allclose(places, nearest := np.rint(places), 0, 1e-6):
        return values[nearest.astype(int).clip(0, len(values) - 1)]
    values, low = np.ascontiguousarray(values), np.floor(places).astype(int)
    share = (places - low).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1))
    taps = {0: 1 - share, 1: share}
    if interpolation == "bicubic":
        taps = {-1: _far(1 + share), 0: _near(share), 1: _near(1 - share), 2: _far(2 - share)}
    total = np.zeros((len(places), *values.shape[1:]), np.float32)
    for offset, weights in taps.items():
        total += values[(low + offset).clip(0, len(values) - 1)] * weights
    return total


def _near(distance: Array) -> Array:
    return ((CUBIC + 2) * distance - CUBIC - 3) * distance**2 + 1


def _far(distance: Array) -> Array:
    return CUBIC * (((distance - 5) * distance + 8) * distance - 4)
