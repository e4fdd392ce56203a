"""An image as overlapping tiles that a model can take, and their outputs as one image again.

A tile is described by a `Frame`, whose corner is negative where the image starts before the tile.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from trtforge.core.config.data import Range
from trtforge.core.tensors import Array
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.modalities.sampling import Interpolation, positions, resampled

MOST_OVERLAP = 96
BAND = 256
"""An answer is put together this many rows at a time, to save memory."""
ALIGNMENT_POINTS = 64
"""Tiles are aligned on a grid with about this many points along a tile's shorter side."""
FLAT = 1e-4
"""An overlap with less than this share of its tile's variance says nothing about scale."""


def overlap(side: int) -> int:
    """How many pixels two tiles with this side share, at least."""
    return min(side // 3, MOST_OVERLAP)


def in_multiples(span: Range, multiple: int) -> Range:
    """The nearest range whose three sizes are multiples of a number."""
    least = math.ceil(span.min / multiple)
    usual, most = (max(least, round(size / multiple)) for size in (span.opt, span.max))
    return Range(min=least * multiple, opt=usual * multiple, max=most * multiple)


def tile_frames(
    image: tuple[int, int],
    size: tuple[int, int],
    spans: Sequence[Range],
    multiple: int,
    always_pads: bool = False,
) -> list[Frame]:
    """The tiles of an image that runs at a width and height, from its middle outwards.

    `spans` are the widths and the heights that the model takes. With `always_pads`, a side that is
    a multiple already is padded to the next.
    """
    (width, lefts), (height, tops) = (
        _cut(length, span, multiple, always_pads) for length, span in zip(size, spans, strict=True)
    )
    corners = sorted(
        product(lefts, tops), key=lambda at: math.dist(at, (lefts[-1] / 2, tops[-1] / 2))
    )
    return [Frame(image, (width, height), size, (-left, -top)) for left, top in corners]


def _cut(length: int, span: Range, multiple: int, always_pads: bool) -> tuple[int, list[int]]:
    """The side of the fewest equal tiles that cover a length, and where each starts.

    They start at multiples, so that a model's strides and windows fall as on the whole image.
    """
    padded = math.ceil((length + always_pads) / multiple) * multiple
    if length <= span.max:
        return min(max(padded, span.min), span.max), [0]
    least, most, shared = span.min, span.max, overlap(span.max)
    if most % multiple or most - shared < multiple:
        padded, least, multiple = length, most, 1
    whole, least, most, shared = (math.ceil(n / multiple) for n in (padded, least, most, shared))
    count = math.ceil((whole - shared) / (most - shared))
    side = max(least, math.ceil((whole + (count - 1) * shared) / count))
    starts = (number * (whole - side) // (count - 1) for number in range(count))
    return side * multiple, [start * multiple for start in starts]


def cut_out(pixels: Array, frames: Sequence[Frame]) -> Iterator[Array]:
    """The tiles of an image `[height, width, channels]`, which is mirrored past its far edges."""
    right, bottom = np.max([np.subtract(frame.input, frame.corner) for frame in frames], 0)
    lacking = [(0, bottom - pixels.shape[0]), (0, right - pixels.shape[1]), (0, 0)]
    padded = np.pad(pixels, lacking, "symmetric")
    for frame in frames:
        (left, top), (width, height) = np.negative(frame.corner), frame.input
        yield padded[top : top + height, left : left + width]


class Side:
    """One axis of a tile: the answer's pixels that it covers, and how much it counts for each."""

    def __init__(self, frame: Frame, axis: int, size: int) -> None:
        """`size` is the output's along this axis."""
        side, start = frame.input[axis], frame.corner[axis]
        end = start + frame.size[axis]
        self.unpadded = slice(max(0, start * size // side), math.ceil(min(end, side) * size / side))
        """The part of the output that is for the image."""
        centres = positions(frame, axis, side) + 0.5
        covered = slice(*np.searchsorted(centres, [0, side]).tolist())
        centres = centres[covered]
        self.pixels = range(covered.start, covered.stop)
        self.positions = positions(frame, axis, size)[covered] - self.unpadded.start
        # A model lacks context near a cut, so the outer quarter of an overlap counts for nothing.
        from_cut = np.minimum(
            centres + (0 if start < 0 else np.inf), side - centres + (0 if end > side else np.inf)
        )
        self.weights = (2 * from_cut / max(1, overlap(side)) - 0.5).clip(0, 1).astype(np.float32)

    def among(self, wanted: range) -> tuple[slice, slice]:
        """The wanted pixels that it covers: their places among those, and among its own."""
        low, high = (bisect_left(wanted, end) for end in (self.pixels.start, self.pixels.stop))
        own, first = wanted[low:high], self.pixels.start
        return slice(low, high), slice(own.start - first, own.stop - first, own.step)


class Tile:
    """One window's output `[height, width, channels]`, and where it lies in the answer."""

    def __init__(self, output: Array, frame: Frame, interpolation: Interpolation) -> None:
        """The `image` of the frame is the answer's size."""
        self.across, self.down = (Side(frame, axis, output.shape[1 - axis]) for axis in (0, 1))
        self.values = output[self.down.unpadded, self.across.unpadded]
        self.interpolation = interpolation

    def at(self, columns: range, rows: range) -> tuple[tuple[slice, slice], Array, Array] | None:
        """The part of a grid that it covers, if any, with its values and its weights there."""
        (ys, down), (xs, across) = self.down.among(rows), self.across.among(columns)
        if ys.start == ys.stop or xs.start == xs.stop:
            return None
        places = self.across.positions[across], self.down.positions[down]
        weights = np.outer(self.down.weights[down], self.across.weights[across])[..., None]
        return (ys, xs), resampled(self.values, *places, self.interpolation), weights


def blended(tiles: Sequence[Tile], size: tuple[int, int]) -> Iterator[tuple[slice, Array]]:
    """The answer of this width and height, in bands of rows. Each tile fades into the next."""
    columns, channels = range(size[0]), tiles[0].values.shape[2]
    for top in range(0, size[1], BAND):
        rows = range(top, min(top + BAND, size[1]))
        parts = [part for tile in tiles if (part := tile.at(columns, rows))]
        if len(tiles) == 1 and parts and parts[0][1].shape[:2] == (len(rows), len(columns)):
            yield slice(top, rows.stop), parts[0][1]
            continue
        total, weight = (np.zeros((len(rows), len(columns), n), np.float32) for n in (channels, 1))
        for place, values, weights in parts:
            total[place] += values * weights
            weight[place] += weights
        yield slice(top, rows.stop), total / np.where(weight, weight, 1)


def align(tiles: Sequence[Tile], size: tuple[int, int]) -> None:
    """Give each tile the scale and the shift of those before it, by where they overlap."""
    step = max(1, min(len(tiles[0].across.pixels), len(tiles[0].down.pixels)) // ALIGNMENT_POINTS)
    columns, rows = range(0, size[0], step), range(0, size[1], step)
    total, weight = np.zeros((2, len(rows), len(columns), 1))
    for tile in tiles:
        if (part := tile.at(columns, rows)) is None:
            continue
        place, own, weights = part
        if (shared := weights * weight[place]).any():
            known = total[place] / np.where(weight[place], weight[place], 1)
            means = [np.average(each, weights=shared) for each in (known, own)]
            variances = [
                np.average((each - mean) ** 2, weights=shared) + FLAT * own.var()
                for each, mean in zip((known, own), means, strict=True)
            ]
            gain = math.sqrt(variances[0] / variances[1]) if own.var() else 1.0
            shift = float(means[0] - gain * means[1])
            tile.values, own = tile.values * gain + shift, own * gain + shift
        total[place] += own * weights
        weight[place] += weights
