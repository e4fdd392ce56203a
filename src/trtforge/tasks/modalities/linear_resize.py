"""Bilinear resizing with no antialiasing, which gives the bytes that OpenCV's `resize` gives.

Each new pixel mixes the four old ones around its centre, however far the image shrinks. Pillow
mixes all that it covers, and a model that was trained on the one answers otherwise on the other.
"""

import numpy as np

from trtforge.core.tensors import Array

ONE = 2048
"""A weight is a whole number, in this unit."""


def resize_linear(pixels: Array, size: tuple[int, int]) -> Array:
    """Resize uint8 pixels, `[height, width, channels]`, to a width and a height."""
    height, width, channels = pixels.shape
    if (width, height) == size:
        return pixels
    left, right, left_weight, right_weight = _neighbours(width, size[0], channels)
    top, bottom, top_weight, bottom_weight = _neighbours(height, size[1], 1)
    rows, places = np.unique([top, bottom], return_inverse=True)
    flat = pixels.reshape(height, -1)[rows]
    lines = (flat.take(left, 1) * left_weight + flat.take(right, 1) * right_weight) >> 4
    upper, lower = lines[places.reshape(2, -1)]
    total = (upper * top_weight[:, None] >> 16) + (lower * bottom_weight[:, None] >> 16)
    return ((total + 2) >> 2).astype(np.uint8).reshape(size[1], size[0], channels)


def _neighbours(old: int, new: int, channels: int) -> tuple[Array, Array, Array, Array]:
    """For each new value along an axis: the old one before it and after it, and their weights."""
    centres = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    floor = np.floor(centres)
    before, after = (
        ((floor.astype(int) + step).clip(0, old - 1)[:, None] * channels + np.arange(channels))
        for step in (0, 1)
    )
    share = (centres - floor).repeat(channels)
    first, second = (np.rint(each * ONE).astype(np.int32) for each in (1 - share, share))
    return before.ravel(), after.ravel(), first, second
