"""An object's mask, from the model's grid of logits to the image's pixels.

The grid covers the model's input. It is sampled once, bilinearly, at the centre of each pixel.
"""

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
    """YOLO's: a weighted sum of `[planes, height, width]`, cut to a box in the image's pixels."""
    left, top, right, bottom = np.ceil(box).astype(int).tolist()
    columns, across = _weights(np.arange(left, right), 0, prototypes.shape[2], frame)
    rows, down = _weights(np.arange(top, bottom), 1, prototypes.shape[1], frame)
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
    columns, across = _weights(spans[0], 0, logits.shape[1], frame)
    rows, down = _weights(spans[1], 1, logits.shape[0], frame)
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


def _weights(pixels: Array, axis: int, cells: int, frame: Frame) -> tuple[slice, Array]:
    """The cells that some pixels depend on, and the weight of each such cell in each pixel."""
    places = _places(pixels, axis, cells, frame)
    start, stop = (int(places[0]), min(cells, int(places[-1]) + 2)) if places.size else (0, 0)
    weights = (1 - abs(places[:, None] - np.arange(start, stop))).clip(0)
    return slice(start, stop), weights.astype(np.float32)
