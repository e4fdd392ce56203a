"""Timing a call with the host's clock."""

import math
import time
from collections.abc import Callable

from trtforge.core.config.timing import Benchmark
from trtforge.evaluate.benchmark.stopping import SECONDARY, Stopwatch, Target
from trtforge.runtime.drivers.base import Clock

FEWEST_RUNS = 3


def time_calls(
    call: Callable[[], object], method: Benchmark, target: Target = SECONDARY
) -> list[float]:
    """Milliseconds for each call, after a warm-up of at least one."""
    warm_at = time.perf_counter() + method.warmup_ms / 1000
    call()
    while time.perf_counter() < warm_at:
        call()
    return time_warm_calls(call, method, target)


def time_warm_calls(
    call: Callable[[], object], method: Benchmark, target: Target = SECONDARY
) -> list[float]:
    """The same, for a call that needs no warm-up."""
    times: list[float] = []
    watch = Stopwatch(method, target)
    while not watch.is_done(len(times), times):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return times


def host_clock(method: Benchmark, target: Target = SECONDARY) -> Clock:
    """What a driver times its runs with. A run of many steps counts as so many iterations."""

    def clock(call: Callable[[], object], steps: int = 1) -> list[float]:
        runs = max(min(FEWEST_RUNS, method.iterations), math.ceil(method.iterations / steps))
        return time_calls(call, method.model_copy(update={"iterations": runs}), target)

    return clock
