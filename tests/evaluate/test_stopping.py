"""When a timing stops, on seeded series with their own clock, and on the host's."""

import time
from pathlib import Path

import numpy as np
import pytest
import yaml

from trtforge.core.config.timing import Benchmark
from trtforge.evaluate.benchmark.host import time_calls
from trtforge.evaluate.benchmark.items import LONG_STREAM_S, items_per_second
from trtforge.evaluate.benchmark.stopping import LATENCY, SECONDARY, Stopwatch, shortened


def timed(series, **method):
    """The times that are taken from a series before the rule stops it."""
    times, elapsed = [], [0.0]
    watch = Stopwatch(Benchmark(**method), LATENCY, now=lambda: elapsed[0])
    while not watch.is_done(len(times), times):
        times.append(series[len(times)])
        elapsed[0] += times[-1] / 1000
    return times


def noisy(median_ms, spread, seed=0):
    return median_ms * np.random.default_rng(seed).lognormal(0, spread, 20_000)


def seconds(times):
    return sum(times) / 1000


def test_steady_times_stop_early_but_leave_runs_for_p99():
    assert seconds(timed(noisy(0.2, 0.01))) == pytest.approx(LATENCY.least_s, abs=0.001)
    assert len(timed(noisy(4, 0.01))) == LATENCY.runs


def test_noisier_times_run_longer_and_their_median_is_within_the_tolerance():
    runs = [timed(noisy(1, 0.06, seed)) for seed in range(60)]
    assert 2 * LATENCY.least_s < np.median([seconds(times) for times in runs]) < LATENCY.most_s
    assert np.mean([abs(np.median(times) - 1) <= LATENCY.tolerance for times in runs]) >= 0.9


def test_a_clock_that_is_still_ramping_up_is_waited_for():
    series = noisy(0.2, 0.002)
    series[:1000] *= 1.2  # Most of the first 0.3 s, with a narrow interval of their own.
    assert np.median(timed(series)) == pytest.approx(0.2, rel=LATENCY.tolerance)


def test_times_that_never_settle_and_slow_ones_stop_at_the_limit():
    assert seconds(timed(noisy(1, 0.8))) == pytest.approx(LATENCY.most_s, abs=0.02)
    assert len(timed(noisy(70, 0))) == 43
    assert len(timed(noisy(900, 0))) == Benchmark().iterations


def test_the_users_duration_and_iterations_hold_however_steady_the_times_are():
    assert seconds(timed(noisy(1, 0), duration_s=5)) == pytest.approx(5, abs=0.002)
    assert len(timed(noisy(1, 0), duration_s=0, iterations=7)) == 7
    assert len(timed(noisy(1, 0), iterations=5000)) == 5000
    assert shortened(Benchmark(duration_s=3), 1 / 3) == Benchmark(duration_s=1)


def test_on_the_hosts_clock_no_call_starts_after_the_limit():
    started = time.perf_counter()
    times = time_calls(lambda: time.sleep(0.002), Benchmark(warmup_ms=0, iterations=2))
    assert time.perf_counter() - started >= SECONDARY.least_s
    assert seconds(times[:-1]) < SECONDARY.most_s or len(times) == 2


def test_a_stream_of_items_goes_on_while_it_has_had_too_few():
    class Slow:
        answered = 0

        def stream(self, items):
            for item in items:
                time.sleep(0.01)
                self.answered += 1
                yield item

    enough, too_few, started = Slow(), Slow(), time.perf_counter()
    assert items_per_second(too_few, ["item"], 0, wanted=10_000) < 100
    assert time.perf_counter() - started >= LONG_STREAM_S
    items_per_second(enough, ["item"], 0, wanted=3)
    assert enough.answered == 3 < too_few.answered
    items_per_second(capped := Slow(), ["item"], 60, wanted=10_000, most=5)
    assert capped.answered == 5


def test_the_default_project_sets_no_duration():
    params = yaml.safe_load((Path(__file__).parents[2] / "params.yaml").read_text())
    assert params["benchmark"]["duration_s"] is None is Benchmark().duration_s
