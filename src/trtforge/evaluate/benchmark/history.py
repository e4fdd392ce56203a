"""A CSV file with a line for every timing ever made in a project."""

import csv
import fcntl
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from trtforge.evaluate.benchmark.statistics import Timing

COLUMNS = ("name", "batch", "mean_ms", "min_ms", "max_ms", "samples_per_second", "device", "time")


def append(file: Path, name: str, batch: int, timing: Timing, device: str) -> None:
    """Add one timing, if anything was timed."""
    if not (times := timing.latency_ms or timing.end_to_end_ms):
        return
    figures = (times.mean, times.min, times.max, timing.samples_per_second)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    add_lines(file, [[name, batch, *(f"{figure:.6g}" for figure in figures), device, now]])


def add_lines(file: Path, lines: Sequence[Sequence[object]]) -> None:
    """Add rows as they are, after a header if the file is new."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a", encoding="utf-8", newline="") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        earlier = file.read_bytes()
        # An editor, or a kill, may have left the last line open.
        stream.write("\n" if earlier and not earlier.endswith(b"\n") else "")
        csv.writer(stream, lineterminator="\n").writerows(lines if earlier else [COLUMNS, *lines])
