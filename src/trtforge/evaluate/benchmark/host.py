"""Timing a call with the host's clock."""

import math
import time
from collections.abc import Callable

from trtforge.core.config.timing import Benchmark
from trtforge.runtime.drivers.base import Clock

FEWEST_RUNS = 3

# Enough for any percentile, however fast the call is.
MAX_ITERATIONS = 200_000


def enough(count: int, started: float, method: Benchmark) -> bool:
    """Whether a timing has reached both its length and its number of runs."""
    timed_out = time.perf_counter() - started >= method.duration_s
    return count >= method.iterations and (timed_out or count >= MAX_ITERATIONS)


def time_calls(call: Callable[[], object], method: Benchmark) -> list[float]:
    """Milliseconds for each call, after a warm-up of at least one."""
    warm_at = time.perf_counter() + method.warmup_ms / 1000
    call()
    while time.perf_counter() < warm_at:
        call()
    times: list[float] = []
    started = time.perf_counter()
    while not enough(len(times), started, method):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return times


def host_clock(method: Benchmark) -> Clock:
    """What a driver times its runs with. A run of many steps counts as so many iterations."""

    def clock(call: Callable[[], object], steps: int = 1) -> list[float]:
        runs = max(min(FEWEST_RUNS, method.iterations), math.ceil(method.iterations / steps))
        return time_calls(call, method.model_copy(update={"iterations": runs}))

    return clock
