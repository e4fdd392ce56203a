"""Outputs whose rows are what the data selected, such as boxes, compared in any order."""

import math
from dataclasses import dataclass

import numpy as np

from trtforge.core.tensors import Array, is_float
from trtforge.evaluate.validate.neighbours import nearest_rows

FINEST = 1e-3


@dataclass
class Matching:
    """Sums over batches."""

    rows: int = 0
    lost: int = 0
    gained: int = 0
    squared_error: float = 0
    squared_size: float = 0
    first_miss: str = ""

    def add(self, actual: Array, expected: Array, axis: int, reach: float, name: str) -> None:
        """Rows match if no value differs by more than `reach` of the largest in its column."""
        ours, theirs = (_rows(side, axis) for side in (actual, expected))
        lost, gained = len(theirs), len(ours)
        if lost and gained and ours.shape[1] == theirs.shape[1]:
            peak = np.abs(theirs).max(0)
            unit = max(reach, FINEST) * np.where(peak, peak, 1) if is_float(expected.dtype) else 0.5
            nearest = nearest_rows(ours / unit, theirs / unit)
            found = nearest >= 0
            self.squared_error += float(np.sum((ours[nearest[found]] - theirs[found]) ** 2))
            self.squared_size += float(np.sum(theirs[found] ** 2))
            strays = nearest_rows(theirs / unit, ours / unit) < 0
            # One row may be the nearest of two, so the counts must agree as well.
            lost = max(int((~found).sum()), len(theirs) - len(ours))
            gained = max(int(strays.sum()), len(ours) - len(theirs))
        self.rows += len(theirs)
        self.lost, self.gained = self.lost + lost, self.gained + gained
        self.first_miss = self.first_miss or (name if lost or gained else "")

    @property
    def agreement(self) -> float:
        """The share of all the rows on either side that are on both."""
        total = self.rows + self.gained
        return (self.rows - self.lost) / total if total else 1.0

    @property
    def relative_error(self) -> float:
        """Of the rows that match."""
        return math.sqrt(self.squared_error / self.squared_size) if self.squared_size else 0.0


def _rows(array: Array, axis: int) -> Array:
    """A row is what follows the axis or, if nothing does, as after NonZero, what precedes it."""
    values = np.nan_to_num(np.atleast_1d(array).astype(np.float64), posinf=1e30, neginf=-1e30)
    if axis >= values.ndim - 1:
        return values.reshape(math.prod(values.shape[:-1]), values.shape[-1]).T
    return values.reshape(math.prod(values.shape[: axis + 1]), math.prod(values.shape[axis + 1 :]))
