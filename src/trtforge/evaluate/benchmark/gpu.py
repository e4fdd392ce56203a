"""Timing an engine as trtexec does: CUDA events around graph launches, two in flight."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

from trtforge.core.config.timing import Benchmark
from trtforge.evaluate.benchmark.stopping import LATENCY, Stopwatch, Target
from trtforge.evaluate.benchmark.trace import Trace
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt.runner import Runner

IN_FLIGHT = 2
ROUNDS = 9
LOADS = 3  # Two loads of one engine differ by more than two rounds of one load do.
TURN = Benchmark(warmup_ms=20, duration_s=0.1)


def time_on_gpu(runners: Sequence[Runner], method: Benchmark, target: Target = LATENCY) -> Trace:
    """Time the batches that are already on the device, all runners at once, with no transfers."""
    for runner in runners:
        runner.launch(transfers=False)
    warm_up = Benchmark(duration_s=method.warmup_ms / 1000, iterations=2)
    _launch_repeatedly(runners, warm_up, target)
    return _launch_repeatedly(runners, method, target)


def time_in_turns(
    runners: Sequence[Runner],
    count: int,
    statistic: Callable[[Sequence[float]], float] = statistics.median,
) -> list[list[float]]:
    """Each runner's time in every round, so that a drifting clock treats them alike."""
    rounds = [
        [statistic(time_on_gpu([runner], TURN).gpu_ms) for runner in runners] for _ in range(count)
    ]
    return [list(times) for times in zip(*rounds, strict=True)]


def _launch_repeatedly(runners: Sequence[Runner], method: Benchmark, target: Target) -> Trace:
    free = deque((r, cuda.Event(), cuda.Event()) for _ in range(IN_FLIGHT) for r in runners)
    flying: deque[tuple[Runner, cuda.Event, cuda.Event]] = deque()
    trace, origin = Trace(), cuda.Event()
    filler = cuda.DeviceMemory(2 * cuda.l2_bytes()) if method.cold_l2 else None

    def land() -> None:
        _, start, end = slot = flying.popleft()
        end.wait()
        trace.gpu_ms.append(end.ms_since(start))
        if method.export_times:
            trace.gpu_start_ms.append(start.ms_since(origin))
        free.append(slot)

    runners[0].stream.record(origin)
    origin.wait()
    watch = Stopwatch(method, target)
    started = watch.started
    while not watch.is_done(len(trace.enqueue_ms), trace.gpu_ms):
        if not free:
            land()
        flying.append(free.popleft())
        runner, start, end = flying[-1]
        if filler:
            runner.stream.fill(filler, 0)
        before = time.perf_counter()
        runner.stream.record(start)
        runner.launch(transfers=False)
        runner.stream.record(end)
        trace.enqueue_ms.append((time.perf_counter() - before) * 1000)
        trace.enqueue_start_ms.append((before - started) * 1000)
    while flying:
        land()
    # Emptying the cache is not the engine's time.
    trace.seconds = sum(trace.gpu_ms) / 1000 if filler else time.perf_counter() - started
    return trace
