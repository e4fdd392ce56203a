"""The decisions that an answer is made of, such as each pixel's class or each box's presence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtforge.core.tensors import Array, Arrays

NOTHING = -1
"""In place of a class: this side has no box, entity or word here."""
MOVED = -2
"""In place of the engine's class: it has the same thing, in another place."""


class Compared(NamedTuple):
    """One window's outputs from an engine and from the reference."""

    actual: Arrays
    expected: Arrays
    about: Any


@dataclass
class Decisions:
    """The decisions of one item, as the reference and an engine made them."""

    expected: Array
    """The class that the reference chose in each."""
    actual: Array
    gaps: Array
    """How far the reference's own scores were from the engine's choice. NaN is unknown."""
    scores: Array | None = None
    """Those scores, which give the gaps a scale. None where gaps are shares, from 0 to 1."""
    axis: int | None = -1
    """The axis along which the scores compete. With None, each is compared with zero."""

    @classmethod
    def of_best(cls, actual: Array, expected: Array, none: Sequence[int] = ()) -> "Decisions":
        """Each row chooses its best class. The classes in `none` mean that nothing is there."""
        ours, theirs, rows = actual.argmax(1), expected.argmax(1), np.arange(len(expected))
        with np.errstate(invalid="ignore"):
            gaps = expected[rows, theirs].astype(np.float64) - expected[rows, ours]
        ours, theirs = (np.where(np.isin(side, none), NOTHING, side) for side in (ours, theirs))
        return cls(theirs, ours, gaps, expected)
