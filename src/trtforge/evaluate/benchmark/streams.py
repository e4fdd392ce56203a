"""Throughput with several execution contexts of one engine running at once."""

from trtforge.core.config.timing import Benchmark
from trtforge.core.errors import UnsupportedError
from trtforge.core.tensors import Arrays, portable, relative_error
from trtforge.evaluate.benchmark.gpu import time_on_gpu
from trtforge.evaluate.benchmark.statistics import Throughput, summarize
from trtforge.runtime.tensorrt.runner import Runner

SAME = 1e-2


def sweep_streams(first: Runner, feed: Arrays, batch: int, method: Benchmark) -> list[Throughput]:
    """An engine whose streams disturb each other is refused."""
    counts = set(method.streams) - {1}
    if counts and method.cold_l2:  # Streams run warm, so they need a warm one to compare with.
        counts.add(1)
    warm = method.model_copy(update={"cold_l2": False, "export_times": False})
    runners, sweep, expected = [first], [], first.run(feed)
    for count in sorted(counts):
        while len(runners) < count:
            runners.append(Runner(first.plan))
            runners[-1].run(feed)
        trace = time_on_gpu(runners, warm)
        for outputs in (runner.fetch() for runner in runners):
            for name, array in expected.items():
                if relative_error(portable(outputs[name]), portable(array)) > SAME:
                    raise UnsupportedError(f'Output "{name}" changes when {count} streams run.')
        sweep.append(
            Throughput(
                streams=count,
                samples_per_second=batch * len(trace.gpu_ms) / trace.seconds,
                latency_ms=summarize(trace.gpu_ms),
            )
        )
    return sweep
