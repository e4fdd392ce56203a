"""Timing an engine as trtexec does: CUDA events around graph launches, two in flight."""

import time
from collections import deque
from dataclasses import dataclass, field

from trtforge.benchmark.host import enough
from trtforge.config.params import Benchmark
from trtforge.engine.cuda import Event
from trtforge.engine.runner import Runner

IN_FLIGHT = 2
UNSTEADY = 0.025
HOST_BOUND = 0.8


@dataclass
class Trace:
    gpu_ms: list[float] = field(default_factory=list)
    enqueue_ms: list[float] = field(default_factory=list)
    seconds: float = 0.0


def time_on_gpu(runner: Runner, method: Benchmark) -> Trace:
    """Time the batch that is already on the device. Transfers are not included."""
    runner.launch(transfers=False)
    _launch_repeatedly(runner, Benchmark(duration_s=method.warmup_ms / 1000, iterations=2))
    return _launch_repeatedly(runner, method)


def _launch_repeatedly(runner: Runner, method: Benchmark) -> Trace:
    free = deque((Event(), Event()) for _ in range(IN_FLIGHT))
    flying: deque[tuple[Event, Event]] = deque()
    trace, stream = Trace(), runner.stream

    def land() -> None:
        start, end = flying.popleft()
        end.wait()
        trace.gpu_ms.append(end.ms_since(start))
        free.append((start, end))

    started = time.perf_counter()
    while not enough(len(trace.enqueue_ms), started, method):
        if not free:
            land()
        flying.append(events := free.popleft())
        before = time.perf_counter()
        stream.record(events[0])
        runner.launch(transfers=False)
        stream.record(events[1])
        trace.enqueue_ms.append((time.perf_counter() - before) * 1000)
    while flying:
        land()
    trace.seconds = time.perf_counter() - started
    return trace
