"""Summaries of timings."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import ClassVar, Literal

import numpy as np
from pydantic import BaseModel

from trtforge.core.stored import Document

# Timings this close are the same.
NOISE = 0.01
UNSTEADY_CLOCK = 0.05


class Latency(BaseModel):
    """Milliseconds per batch."""

    min: float
    max: float
    mean: float
    median: float
    p25: float
    p75: float
    p90: float
    p95: float
    p99: float
    median_interval: tuple[float, float]
    """95% for this run, from order statistics, and widened to the medians of any other loads."""
    variation: float
    iterations: int


def median_interval(ordered: np.ndarray) -> tuple[float, float]:
    """The 95% interval for the median of some sorted times, from order statistics."""
    count = len(ordered)
    rank = max(0, math.floor(count / 2 - 0.98 * math.sqrt(count)) - 1)
    return ordered[rank], ordered[count - 1 - rank]


def summarize(times_ms: Sequence[float], other_medians: Sequence[float] = ()) -> Latency:
    """The percentiles of some times, and an interval for their median."""
    ordered, count = np.sort(times_ms), len(times_ms)
    p25, median, p75, p90, p95, p99 = np.percentile(ordered, [25, 50, 75, 90, 95, 99])
    likely = [*median_interval(ordered), *other_medians]
    return Latency(
        min=ordered[0],
        max=ordered[-1],
        mean=ordered.mean(),
        median=median,
        p25=p25,
        p75=p75,
        p90=p90,
        p95=p95,
        p99=p99,
        median_interval=(min(likely), max(likely)),
        variation=ordered.std() / ordered.mean() if ordered.mean() else 0,
        iterations=count,
    )


def undisturbed(times_ms: Sequence[float]) -> float:
    """The 10th percentile. Another process's load can delay over half of a run's launches."""
    return float(np.percentile(times_ms, 10))


class Layer(BaseModel):
    """One layer of an engine, with its time and its types."""

    name: str
    input_types: str
    ms: float | None = None
    kind: str = ""


class Card(BaseModel):
    """What the driver says of a GPU's speed."""

    compute_capability: str
    multiprocessors: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int
    l2_bytes: int


class Throughput(BaseModel):
    """An engine's rate and latency on several streams at once."""

    streams: int
    samples_per_second: float
    latency_ms: Latency


class ItemRate(BaseModel):
    """What `trtforge.Predictor` gives, from raw items to answers."""

    items_per_second: float
    decoded_on: Literal["cpu", "gpu"]
    alone: dict[str, float]
    """Items a second for each of `preprocessing`, `engine` and `postprocessing` on its own."""
    bottleneck: str
    without_buckets: float | None = None
    """For a model with buckets: items a second with every item padded to the longest."""


class Conditions(BaseModel):
    """The GPU's clocks, throttling and other processes during a timing."""

    clock_mhz: tuple[int, int] | None = None
    """The lowest and the highest."""
    throttled_by: list[str] = []
    other_processes: int | None = None

    def warnings(self) -> list[str]:
        """What about the GPU's state may have disturbed the timing."""
        low, high = self.clock_mhz or (0, 0)
        found = [f"The GPU was slowed by {cause} while timed." for cause in self.throttled_by]
        if low < high * (1 - UNSTEADY_CLOCK):
            found.append(f"The GPU's clock moved by more than {UNSTEADY_CLOCK:.0%} while timed.")
        if self.other_processes:
            found.append("Other processes were on the GPU while it was timed.")
        return found


class Timing(Document):
    """Every timing of one cell, or of one baseline."""

    FILE: ClassVar[str] = "timing.json"

    reason: str | None = None
    """Why nothing was timed."""
    timed_at: datetime | None = None
    engine_sha256: str | None = None
    gpu: str | None = None
    card: Card | None = None
    latency_ms: Latency | None = None
    end_to_end_ms: Latency | None = None
    samples_per_second: float | None = None
    device_memory_bytes: int | None = None
    load_seconds: float | None = None
    streams: list[Throughput] = []
    """With more than one."""
    conditions: Conditions | None = None
    item_rates: list[ItemRate] = []
    """With items decoded on the CPU and then, where it can take JPEG files, on the GPU."""
    layers: list[Layer] = []
    parts_ms: list[float] = []
    """For a split model: each engine's GPU time, and each host part's time on the host's clock."""
    driver_figures: dict[str, int | float | None] = {}
    warnings: list[str] = []

    def stamp(self) -> None:
        """Date it, if anything was timed. Otherwise its file stays the same from run to run."""
        if self.latency_ms or self.end_to_end_ms:
            self.timed_at = datetime.now(UTC).replace(microsecond=0)
