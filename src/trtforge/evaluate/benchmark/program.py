"""Timing a model that runs in parts. Its time is that of the whole, transfers included."""

import statistics
from collections.abc import Sequence

from trtforge.core.config.timing import Benchmark
from trtforge.core.tensors import Arrays
from trtforge.evaluate.benchmark.conditions import watching
from trtforge.evaluate.benchmark.gpu import time_on_gpu
from trtforge.evaluate.benchmark.host import time_calls
from trtforge.evaluate.benchmark.statistics import Timing, summarize
from trtforge.runtime.gpu import cuda
from trtforge.runtime.program import Program
from trtforge.runtime.tensorrt.runner import Runner

ENGINES_SHARE = 1 / 3


def time_program(
    program: Program, runners: Sequence[Runner], feed: Arrays, batch: int, method: Benchmark
) -> Timing:
    """On the host's clock. Each engine is then timed alone, on the inputs that it last had."""
    runs: list[list[float]] = []

    def run() -> None:
        program.run(feed)
        runs.append(list(program.seconds))

    with watching(cuda.bus_id()) as conditions:
        latency = summarize(time_calls(run, method))
    alone = method.model_copy(
        update={"duration_s": method.duration_s * ENGINES_SHARE / len(runners)}
    )
    engines, parts_ms, warnings = iter(runners), [], conditions.warnings()
    for part, seconds in zip(program.interface.parts, zip(*runs, strict=True), strict=True):
        runner = next(engines) if part.runs_on == "engine" else None
        if runner and runner.is_bound:
            parts_ms.append(statistics.median(time_on_gpu([runner], alone).gpu_ms))
        else:
            parts_ms.append(1000 * statistics.median(seconds))
            warnings += ["In the timed batch an engine's part ran on the host."] * bool(runner)
    if method.streams != [1] or method.cold_l2 or method.export_times:
        warnings.append(
            "benchmark.streams, cold_l2 and export_times do not apply to a split model."
        )
    return Timing(
        latency_ms=latency,
        samples_per_second=1000 * batch / latency.mean,
        conditions=conditions,
        parts_ms=parts_ms,
        warnings=warnings,
    )
