"""Timing a program as its driver runs it, with the transfers and the host's work included."""

import statistics
from collections.abc import Sequence

from trtforge.core.config.timing import Benchmark
from trtforge.core.samples import Sample
from trtforge.evaluate.benchmark.conditions import watching
from trtforge.evaluate.benchmark.gpu import time_on_gpu
from trtforge.evaluate.benchmark.host import host_clock
from trtforge.evaluate.benchmark.statistics import Timing, summarize
from trtforge.evaluate.benchmark.stopping import LATENCY, SECONDARY, shortened
from trtforge.runtime.gpu import cuda
from trtforge.runtime.program import Program

ENGINES_SHARE = 1 / 3


def time_program(program: Program, rows: Sequence[Sample], method: Benchmark) -> Timing:
    """On the host's clock. An engine between host parts is then also timed alone, on the GPU's."""
    with watching(cuda.bus_id()) as conditions:
        times = program.driver.time(rows, host_clock(method, LATENCY))
    alone, parts_ms = shortened(method, ENGINES_SHARE / len(program.runners)), []
    latency, warnings = summarize(times.runs_ms), conditions.warnings()
    for graph, host_ms in zip(program.graphs, times.parts_ms, strict=False):
        if graph.runner and graph.runner.is_bound:
            trace = time_on_gpu([graph.runner], alone, SECONDARY)
            parts_ms.append(statistics.median(trace.gpu_ms))
        else:
            parts_ms.append(host_ms)
            if graph.runner:
                warnings.append("In the timed batch an engine's part ran on the host.")
    if method.streams != [1] or method.cold_l2 or method.export_times:
        warnings.append(
            "benchmark.streams, cold_l2 and export_times do not apply to a model that is timed on "
            "the host's clock."
        )
    return Timing(
        latency_ms=latency,
        end_to_end_ms=latency,
        samples_per_second=1000 * len(rows) / latency.mean,
        conditions=conditions,
        parts_ms=parts_ms,
        driver_figures=times.figures,
        warnings=warnings,
    )
