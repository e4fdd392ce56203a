"""Agreement class by class, so that a common class cannot outvote a rare one."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from trtforge.tensors import Array

Z95 = 1.959964
# A class may disagree this many times as often as the whole may.
CLASS_SLACK = 4
FEW_MISSES = 3
OBJECT_VALUES = 8  # So many values of one class in one sample are a thing, and not a speck.


class Tally:
    def __init__(self, min_agreement: float, both_ways: bool = True) -> None:
        """With `both_ways`, a class that appears wrongly counts as much as one that is lost."""
        self.least = max(1 - CLASS_SLACK * (1 - min_agreement), min(min_agreement, 0.5))
        # For the reference's classes, then the engine's: how often each occurs, and is missed.
        self._counts = [(Counter[int](), Counter[int]()) for _ in range(1 + both_ways)]
        self._in_one_sample: str | None = None

    def add(self, actual: Array, expected: Array, missed: Array, sample: str) -> None:
        """`missed` marks the values that differ by more than a close call."""
        for side, values in enumerate((expected, actual)[: len(self._counts)]):
            occurs, misses = (_counted(values.ravel()[pick]) for pick in (..., missed.ravel()))
            self._counts[side][0].update(occurs)
            self._counts[side][1].update(misses)
            for value, count in misses.items():
                if count >= OBJECT_VALUES and count > max(0.5, 1 - self.least) * occurs[value]:
                    said = _said(side, value, count, occurs[value])
                    self._in_one_sample = self._in_one_sample or f"{said} in {sample}"

    def problem(self) -> str | None:
        """What is wrong with some class, as the end of a sentence."""
        return next(self._problems(), self._in_one_sample)

    def _problems(self) -> Iterator[str]:
        for side, (occurs, misses) in enumerate(self._counts):
            for value, count in misses.most_common():
                best = wilson_interval(occurs[value] - count, occurs[value])[1]
                if count > FEW_MISSES and best < self.least:
                    yield _said(side, value, count, occurs[value])


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """A 95% interval for a share."""
    centre = successes + Z95**2 / 2
    reach = Z95 * math.sqrt(successes * (count - successes) / count + Z95**2 / 4)
    return (centre - reach) / (count + Z95**2), (centre + reach) / (count + Z95**2)


def _counted(values: Array) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _said(side: int, value: int, misses: int, count: int) -> str:
    if side == 0:
        return f"loses {misses:,} of the reference's {count:,} values of class {value}"
    return f"gives class {value} wrongly in {misses:,} of its {count:,} cases"
