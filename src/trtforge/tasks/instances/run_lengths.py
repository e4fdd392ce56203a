"""COCO's run-length form of a mask: `{"size": [height, width], "counts": text}`.

The counts are the lengths of the runs of 0 and of 1, down each column in turn. From the fourth on,
each is stored less the one two before it. Each is then written 5 bits to a letter, lowest first.
"""

from typing import Any

import numpy as np

from trtforge.core.tensors import Array

FIRST_LETTER, MORE, SIGN, BITS = 48, 0x20, 0x10, 5
MOST_LETTERS = 7


def encode(window: Array, corner: tuple[int, int], size: tuple[int, int]) -> dict[str, Any]:
    """The mask of an image of this width and height, which is empty but for one window.

    `window` is boolean, and `corner` is the x and y of its first pixel.
    """
    width, height = size
    padded = np.zeros((window.shape[1], window.shape[0] + 2), bool)
    padded[:, 1:-1] = window.T
    columns, rows = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), len(window) + 1)
    return from_edges((columns + corner[0]) * height + rows + corner[1], (width, height))


def from_edges(edges: Array, size: tuple[int, int]) -> dict[str, Any]:
    """The same from the ascending positions, column by column, at which the mask changes."""
    goes_on = np.flatnonzero(edges[1:] == edges[:-1])  # From one column's end to the next's top.
    edges = np.delete(edges, np.concatenate([goes_on, goes_on + 1]))
    area = size[0] * size[1]
    counts = np.diff(edges[edges < area], prepend=0, append=area).astype(np.int64)
    counts[3:] -= counts[1:-2].copy()
    shifted = counts[:, None] >> BITS * np.arange(MOST_LETTERS + 1)
    groups, rest = shifted[:, :-1] & (MORE - 1), shifted[:, 1:]
    has_more = rest != np.where(groups & SIGN, -1, 0)
    is_written = np.arange(MOST_LETTERS) <= has_more.argmin(1)[:, None]
    letters = (groups + MORE * has_more + FIRST_LETTER)[is_written]
    return {"size": [size[1], size[0]], "counts": letters.astype(np.uint8).tobytes().decode()}


def decode(mask: Any) -> Array:
    """Booleans, `[height, width]`."""
    letters = np.frombuffer(mask["counts"].encode(), np.uint8).astype(np.int64) - FIRST_LETTER
    ends = np.flatnonzero(letters & MORE == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    places = np.arange(len(letters)) - starts.repeat(ends - starts + 1)
    counts = np.add.reduceat((letters & (MORE - 1)) << BITS * places, starts)
    counts -= np.where(letters[ends] & SIGN, 1 << BITS * (places[ends] + 1), 0)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(mask["size"][::-1]).T
