"""How close two scores must be for either to be a right answer."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from trtforge.config.limits import Limits
from trtforge.tensors import Array, is_fill, without_offset

# Scores this close, as a share of their size, are tied however coarse the precision is.
WIDEST_TIE = 1e-2
FP32_ROUNDING = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Margins:
    """Gaps between the reference's scores, by what a changed answer across them means."""

    tie: float
    """Up to here it is no change at all."""
    close: float
    """Up to here the precision's own error explains it."""
    clear: float
    """Past here no error within the limits could cause it, so one case is a fault."""


def margins(scores: Iterable[Array], axis: int | None, limits: Limits) -> Margins:
    """From a typical sample. Scores compete along `axis`, or with no axis each with zero."""
    sizes, reaches, levels = [], [], []
    for each in scores:
        values = np.ma.masked_where(is_fill(each), each.astype(np.float64))
        if not values.count():
            continue
        apart = values if axis is None else values - values.mean(axis, keepdims=True)
        levels.append(float(np.sqrt((values**2).mean())))
        sizes.append(float(without_offset(levels[-1], np.sqrt((apart**2).mean()))))
        reaches.append(float(abs(apart).max()))
    size, reach, level = (statistics.median(each or [0]) for each in (sizes, reaches, levels))
    tie = max(min(limits.relative_error, WIDEST_TIE) * size, FP32_ROUNDING * level)
    close = max(tie, limits.relative_error * size)
    # Two scores may each be off by the limit for one value.
    clear = (1 if axis is None else 2) * limits.worst_element_error * max(reach, size)
    return Margins(tie, close, max(clear, 2 * close))
