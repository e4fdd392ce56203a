"""95% intervals for a share, and for a change in one."""

import math
from collections import Counter

from trtforge.evaluate.validate.findings import Change

Z95 = 1.959964


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """Wilson's score interval for the share of successes."""
    centre = successes + Z95**2 / 2
    reach = Z95 * math.sqrt(successes * (count - successes) / count + Z95**2 / 4)
    return (centre - reach) / (count + Z95**2), (centre + reach) / (count + Z95**2)


def paired_change(hits: Counter[tuple[bool, bool]]) -> Change:
    """Agresti and Min's interval, which adds half a sample to each cell of the paired table."""
    count, both, lost, won = hits.total(), hits[True, True], hits[True, False], hits[False, True]
    centre = 100 * (won - lost) / (count + 2)
    reach = 100 * Z95 * math.sqrt(won + lost + 1 - (won - lost) ** 2 / (count + 2)) / (count + 2)
    return Change(
        reference=100 * (both + lost) / count,
        actual=100 * (both + won) / count,
        change=100 * (won - lost) / count,
        interval=(centre - reach, centre + reach),
    )
