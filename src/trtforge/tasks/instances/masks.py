"""An object's mask, from the model's grid of logits to the image's pixels.

The grid covers the model's input, and is sampled bilinearly at the centre of each pixel.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from trtforge.core.tensors import Array
from trtforge.tasks.instances import run_lengths
from trtforge.tasks.modalities.images import Frame


class Window(NamedTuple):
    """The part of an image outside which a mask is empty."""

    pixels: Array
    corner: tuple[int, int]

    def run_lengths(self, frame: Frame) -> dict[str, Any]:
        """The whole mask, in COCO's form."""
        return run_lengths.encode(self.pixels, self.corner, frame.image)

    def box(self) -> list[float]:
        """The corners around the mask's pixels."""
        columns, rows = (np.flatnonzero(self.pixels.any(axis)) for axis in (0, 1))
        if not rows.size:
            return [0, 0, 0, 0]
        return np.add(
            [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], self.corner * 2
        ).tolist()


def from_prototypes(prototypes: Array, coefficients: Array, box: Array, frame: Frame) -> Window:
    """YOLO's: a weighted sum of `[planes, height, width]`, cut to a box in the image's pixels.

    As in Ultralytics, the grid is first upsampled until the padding ends on whole cells. The
    padding is then cut off, and the rest is resized to the image.
    """
    left, top, right, bottom = np.ceil(box).astype(int).tolist()
    _, tall, wide = prototypes.shape
    factor = math.lcm(_upsampling(0, wide, frame), _upsampling(1, tall, frame))
    columns, across = _unpadded_weights(np.arange(left, right), 0, wide, factor, frame)
    rows, down = _unpadded_weights(np.arange(top, bottom), 1, tall, factor, frame)
    logits = np.tensordot(coefficients.astype(np.float32), prototypes[:, rows, columns], 1)
    return Window(down @ logits @ across.T > 0, (left, top))


def from_plane(logits: Array, frame: Frame) -> Window:
    """A query's own, `[height, width]`, which no box cuts."""
    spans = []
    for axis, cells in enumerate(logits.shape[::-1]):
        lit = np.flatnonzero((logits > 0).any(axis))
        places = _places(np.arange(frame.image[axis]), axis, cells, frame)
        is_near = (places > lit[0] - 1) & (places < lit[-1] + 1) if lit.size else places < -1
        spans.append(np.flatnonzero(is_near))
    columns, across = _weights(_places(spans[0], 0, logits.shape[1], frame), logits.shape[1])
    rows, down = _weights(_places(spans[1], 1, logits.shape[0], frame), logits.shape[0])
    left, top = (int(span[0]) if span.size else 0 for span in spans)
    return Window(down @ logits[rows, columns] @ across.T > 0, (left, top))


def cells_in(boxes: Array, grid: tuple[int, ...], size: tuple[int, int]) -> Array:
    """`[N, height, width]`: which cells of a grid lie in boxes, in an input of this size."""
    left, top, right, bottom = (boxes * np.tile(np.divide(grid[::-1], size), 2)).T[..., None]
    rows, columns = map(np.arange, grid)
    down, across = (rows >= top) & (rows < bottom), (columns >= left) & (columns < right)
    return down[:, :, None] & across[:, None]


def _places(pixels: Array, axis: int, cells: int, frame: Frame) -> Array:
    """Where the centres of the image's pixels lie on the grid, along x or y."""
    in_input = (pixels + 0.5) * frame.size[axis] / frame.image[axis] + frame.corner[axis]
    return (in_input * cells / frame.input[axis] - 0.5).clip(0, cells - 1)


def _upsampling(axis: int, cells: int, frame: Frame) -> int:
    """The least factor by which the grid must grow for the image's edges to lie between cells."""
    edges = math.gcd(frame.corner[axis], frame.size[axis]) * cells
    return frame.input[axis] // math.gcd(frame.input[axis], edges)


def _unpadded_weights(
    pixels: Array, axis: int, cells: int, factor: int, frame: Frame
) -> tuple[slice, Array]:
    """As `_weights`, by way of an upsampled grid from which the padding is cut."""
    fine = factor * cells
    first, count = (each[axis] * fine // frame.input[axis] for each in (frame.corner, frame.size))
    positions = _places(pixels, axis, fine, frame).clip(first, first + count - 1)
    low, shares = np.divmod(positions, 1)
    pairs = np.column_stack([low, low + 1])
    span, weights = _weights(((pairs + 0.5) / factor - 0.5).clip(0, cells - 1).ravel(), cells)
    shares = shares.astype(np.float32)[:, None]
    return span, weights[0::2] * (1 - shares) + weights[1::2] * shares


def _weights(places: Array, cells: int) -> tuple[slice, Array]:
    """The cells that some positions depend on, and the weight of each such cell in each."""
    start, stop = (int(places[0]), min(cells, int(places[-1]) + 2)) if places.size else (0, 0)
    weights = (1 - abs(places[:, None] - np.arange(start, stop))).clip(0)
    return slice(start, stop), weights.astype(np.float32)
