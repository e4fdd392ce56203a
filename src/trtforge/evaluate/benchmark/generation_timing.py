"""Timing a loop, from the host's arrays to the host's tokens."""

import math
import statistics
import time
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from trtforge.core.config.timing import Benchmark
from trtforge.core.records.loop import FORCED, Loop, answer_length
from trtforge.core.records.loop_times import LoopTimes
from trtforge.core.samples import SampleSet
from trtforge.core.tensors import Arrays
from trtforge.evaluate.benchmark.host import time_calls
from trtforge.runtime.generation.generator import Generator

FEWEST_RUNS = 3


def _for_a_loop(method: Benchmark, loop: Loop) -> Benchmark:
    """One run of a loop is many iterations."""
    runs = max(min(FEWEST_RUNS, method.iterations), math.ceil(method.iterations / loop.output))
    return method.model_copy(update={"iterations": runs})


def first_batch(samples: SampleSet, batch: int) -> tuple[Arrays, list[float]]:
    """A feed and, for speech, the seconds of sound in each of its rows."""
    rows = list(islice(cycle(samples), batch))
    feed = {name: np.concatenate([row.arrays[name] for row in rows]) for name in rows[0].arrays}
    return feed, [row.about for row in rows if row.about]


def time_loop(
    generator: Generator, feed: Arrays, method: Benchmark, seconds: Sequence[float] = ()
) -> tuple[list[float], LoopTimes]:
    """Each run's milliseconds. Every engine takes as many steps, whatever tokens it chooses."""
    lengths = [answer_length(row, generator.loop.end_tokens) for row in feed[FORCED]]
    given, steps = {name: a for name, a in feed.items() if name != FORCED}, max(lengths)
    firsts: list[float] = []

    def run() -> None:
        started, tokens = time.perf_counter(), generator.tokens(given, steps)
        next(tokens)
        firsts.append(1000 * (time.perf_counter() - started))
        for _ in tokens:
            pass

    runs = time_calls(run, _for_a_loop(method, generator.loop))
    whole, first = statistics.median(runs), statistics.median(firsts[-len(runs) :])
    return runs, LoopTimes(
        first_token_ms=first,
        token_ms=(whole - first) / (steps - 1) if steps > 1 else None,
        tokens_per_second=1000 * sum(lengths) / whole,
        steps=steps,
        times_real_time=1000 * sum(seconds) / whole if seconds else None,
    )
