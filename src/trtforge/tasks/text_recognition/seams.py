"""Joining the frames of a wide line's overlapping windows, so that no character is split."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trtforge.core.tensors import Array


class _Frames(NamedTuple):
    """A window's best tokens, with each frame's middle and the window's ends, in columns."""

    tokens: Array
    middles: Array
    start: int
    stop: int


def joined(best: Sequence[Array], abouts: Sequence[Sequence[int]], blank: int) -> Array:
    """Return the best token of each frame along the whole line. `abouts` are `LineEncoder`'s."""
    if len(best) == 1:
        return best[0]
    windows = [
        _Frames(
            tokens,
            start + (np.arange(len(tokens)) + 0.5) * width / len(tokens),
            start,
            start + width,
        )
        for tokens, (start, width) in zip(best, abouts, strict=True)
    ]
    seams = [-np.inf, *(_seam(*pair, blank) for pair in pairwise(windows)), np.inf]
    kept = [
        window.tokens[(window.middles >= begin) & (window.middles < end)]
        for window, (begin, end) in zip(windows, pairwise(seams), strict=True)
    ]
    return np.concatenate(kept)


def _seam(left: _Frames, right: _Frames, blank: int) -> float:
    """The column in the middle half of the overlap that is farthest from any character.

    Two windows may put one character in neighbouring frames. A seam between those would double the
    character, or lose it.
    """
    middle, reach = (right.start + left.stop) / 2, (left.stop - right.start) // 4
    columns = middle + np.array(sorted(range(-reach, reach + 1), key=abs))
    characters = np.concatenate([each.middles[each.tokens != blank] for each in (left, right)])
    room = np.abs(columns[:, None] - characters).min(1, initial=np.inf)
    return float(columns[room.argmax()])
