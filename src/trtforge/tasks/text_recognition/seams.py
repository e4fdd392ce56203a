"""Joining the frames of a wide line's overlapping windows, so that each character is read once.

Two windows may put one character a few frames apart, and a seam between those places would double
it or lose it. So the windows are joined at a character that both of them read.
"""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from trtforge.core.tensors import Array

MOST_FRAMES_APART = 2


class _Character(NamedTuple):
    """A run of one token, with its first frame and that frame's column in the line."""

    token: int
    frame: int
    column: float
    neighbours: tuple[int, int]
    """The tokens of the characters before and after it."""


class _Window:
    """The best token of each frame, for the columns of the line from `start` to `stop`."""

    def __init__(self, tokens: Array, start: int, width: int, blank: int) -> None:
        self.tokens, self.start, self.stop = tokens, start, start + width
        self.pitch = width / len(tokens)
        self.columns = start + (np.arange(len(tokens)) + 0.5) * self.pitch
        firsts = np.flatnonzero((np.diff(tokens, prepend=blank) != 0) & (tokens != blank)).tolist()
        read = [blank, *tokens[firsts].tolist(), blank]
        self.characters = [
            _Character(read[at], frame, self.columns[frame], (read[at - 1], read[at + 1]))
            for at, frame in enumerate(firsts, 1)
        ]


def joined(best: Sequence[Array], abouts: Sequence[Sequence[int]], blank: int) -> Array:
    """Return the best token of each frame along the whole line. `abouts` are `LineEncoder`'s."""
    if len(best) == 1:
        return best[0]
    windows = [
        _Window(tokens, start, width, blank)
        for tokens, (start, width) in zip(best, abouts, strict=True)
    ]
    kept, begin = [], 0
    for left, right in pairwise(windows):
        end, next_begin = _seam(left, right, begin)
        kept.append(left.tokens[begin:end])
        begin = next_begin
    return np.concatenate([*kept, best[-1][begin:]])


def _seam(left: _Window, right: _Window, begin: int) -> tuple[int, int]:
    """The frames at which the left window ends and the right one begins.

    They lie in the middle half of the overlap, and not before the left one's own `begin`.
    """
    middle, reach = (right.start + left.stop) / 2, (left.stop - right.start) / 4
    low = max(middle - reach, left.start + begin * left.pitch)
    high = max(middle + reach, low)
    near = ([c for c in each.characters if low <= c.column <= high] for each in (left, right))
    shared = [
        (a.neighbours != b.neighbours, abs(a.column - middle), abs(a.column - b.column), a, b)
        for a, b in product(*near)
        if a.token == b.token and abs(a.column - b.column) <= MOST_FRAMES_APART * left.pitch
    ]
    if shared:
        *_, in_left, in_right = min(shared)
        return in_left.frame, in_right.frame
    # With nothing in common, the seam is as far as it can be from any character.
    columns = np.arange(low, high + 1)
    taken = [character.column for character in (*left.characters, *right.characters)]
    seam = columns[np.abs(columns[:, None] - taken).min(1, initial=np.inf).argmax()]
    return int(left.columns.searchsorted(seam)), int(right.columns.searchsorted(seam))
