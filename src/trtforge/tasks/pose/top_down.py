"""A model such as ViTPose, which takes a picture of one person and gives a heatmap a keypoint.

Its input and its heatmaps are aligned by the centres of their corner pixels (UDP), and a peak is
placed between the cells by the curvature of its logarithm (DARK).
"""

import numpy as np
from PIL import Image

from trtforge.core.tensors import Array
from trtforge.tasks.modalities.images import Frame

MARGIN = 1.25
"""The input shows this many times the person's box, which here is the whole image."""
SIGMA, RADIUS = 0.8, 5
LEAST, MOST = 0.001, 50


def fitted(image: Image.Image, size: tuple[int, int]) -> tuple[Image.Image, Frame]:
    """The image in the middle of a black input of this width and height, and where it lies."""
    shown = MARGIN * np.max(np.divide(image.size, size)) * np.array(size)
    scale = np.subtract(size, 1) / shown
    corner = (shown - image.size) / 2 * scale
    pixels = np.asarray(image.convert("RGB"))
    for axis, along in ((0, 1), (1, 0)):
        places, last = (
            (np.arange(size[along]) - corner[along]) / scale[along],
            image.size[along] - 1,
        )
        before = np.floor(places).astype(int).clip(0, last)
        is_inside = (places >= 0) & (places <= last)
        weights = np.stack([1 - (places - before), places - before]) * is_inside
        first, second = np.expand_dims(weights, (2 - axis, 3))
        pixels = (
            pixels.take(before, axis) * first + pixels.take(before + 1, axis, mode="clip") * second
        )
    frame = Frame(image.size, size, tuple((image.size * scale).tolist()), tuple(corner.tolist()))
    return Image.fromarray(np.rint(pixels).astype(np.uint8)), frame


def as_row(heatmaps: Array, size: tuple[int, int]) -> Array:
    """`[keypoints, height, width]` as one object that fills an input of this width and height."""
    count, height, width = heatmaps.shape
    flat = heatmaps.reshape(count, -1)
    rows, columns = np.divmod(flat.argmax(1), width)
    places = np.column_stack([columns, rows]) + _offsets(heatmaps, rows, columns)
    points = places * np.subtract(size, 1) / [width - 1, height - 1]
    keypoints = np.column_stack([points, flat.max(1)])
    return np.array([[0, 0, *size, flat.max(1).mean(), 0, *keypoints.ravel()]])


def _offsets(heatmaps: Array, rows: Array, columns: Array) -> Array:
    """One step of Newton's method from each peak's cell, on the logarithm of the blurred map."""
    down, across = (_blur(side) for side in heatmaps.shape[1:])
    logs = np.log((down @ heatmaps @ across.T).clip(LEAST, MOST))
    padded = np.pad(logs, [(0, 0), (1, 1), (1, 1)], "edge")

    def at(x: int, y: int) -> Array:
        return padded[np.arange(len(padded)), rows + 1 + y, columns + 1 + x]

    slope = np.column_stack([at(1, 0) - at(-1, 0), at(0, 1) - at(0, -1)]) / 2
    xx, yy = at(1, 0) - 2 * at(0, 0) + at(-1, 0), at(0, 1) - 2 * at(0, 0) + at(0, -1)
    xy = (at(1, 1) - 2 * at(0, 0) + at(-1, -1) - xx - yy) / 2
    curvature = np.stack([xx, xy, xy, yy], 1).reshape(-1, 2, 2) + np.finfo("f").eps * np.eye(2)
    return -(np.linalg.pinv(curvature) @ slope[..., None])[..., 0]


def _blur(side: int) -> Array:
    """The matrix of a Gaussian blur along one axis, which is mirrored at its ends."""
    kernel = np.exp(-((np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2) / 2)
    mirrored = np.pad(np.eye(side), [(RADIUS, RADIUS), (0, 0)], "symmetric")
    return (
        np.lib.stride_tricks.sliding_window_view(mirrored, len(kernel), 0) @ kernel / kernel.sum()
    )
