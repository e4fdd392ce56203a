"""When a timing stops: after the user's duration, or once its median is known well enough."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trtforge.core.config.timing import Benchmark
from trtforge.evaluate.benchmark.statistics import median_interval

# Enough for any percentile, however fast the call is.
MAX_ITERATIONS = 200_000
# Testing the median holds up the next launch, so it is done seldom, and on few of the times.
TEST_SPACING, MOST_TESTED = 1.25, 2000


@dataclass(frozen=True)
class Target:
    """How well a median must be known, where the user has set no duration."""

    tolerance: float
    """How far from the median its interval may reach, as a share of it."""
    runs: int
    """The fewest runs that may settle it."""
    least_s: float
    most_s: float
    """The timing ends here, settled or not."""


# The slowest of 300 runs is beyond the true p99 with a probability of 95%.
LATENCY = Target(tolerance=0.005, runs=300, least_s=0.3, most_s=3)
"""For the time by which engines are ranked."""
SECONDARY = Target(tolerance=0.02, runs=30, least_s=0.1, most_s=0.5)
"""For times that decide nothing: end to end, a part of a program, and the CPU's baseline."""


def is_settled(times_ms: Sequence[float], tolerance: float) -> bool:
    """Whether the median's 95% interval is narrow enough, and the times do not drift.

    The interval assumes independent runs. A clock that is still ramping up breaks that
    assumption, so each quarter's own median must agree too. That is known half as well.
    """
    times = np.array(times_ms[:: 1 + len(times_ms) // MOST_TESTED])
    median, (low, high) = np.median(times), median_interval(np.sort(times))
    drift = max(abs(np.median(quarter) - median) for quarter in np.array_split(times, 4))
    return bool(max(median - low, high - median, drift / 2) <= tolerance * median)


class Stopwatch:
    """Starts with a timing, and says when that has gone on for long enough."""

    def __init__(
        self, method: Benchmark, target: Target, now: Callable[[], float] = time.perf_counter
    ) -> None:
        self._method, self._target, self._now = method, target, now
        self._next_test_s = target.least_s
        self.started = now()

    def is_done(self, runs: int, times_ms: Sequence[float]) -> bool:
        """Whether to stop after starting `runs` runs, of which `times_ms` have ended."""
        method, target, seconds = self._method, self._target, self._now() - self.started
        if runs < method.iterations:
            return False
        if runs >= MAX_ITERATIONS:
            return True
        if method.duration_s is not None:
            return seconds >= method.duration_s
        if seconds >= target.most_s:
            return True
        if len(times_ms) < target.runs or seconds < self._next_test_s:
            return False
        self._next_test_s = seconds * TEST_SPACING
        return is_settled(times_ms, target.tolerance)


def shortened(method: Benchmark, share: float) -> Benchmark:
    """The method for a timing that follows the main one, on a GPU that is already warm."""
    if method.duration_s is None:
        return method.model_copy(update={"warmup_ms": method.warmup_ms * share})
    return method.model_copy(update={"duration_s": method.duration_s * share})
