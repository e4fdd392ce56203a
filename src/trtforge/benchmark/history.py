"""A CSV file with a line for every timing ever made in a project."""

import csv
from datetime import UTC, datetime
from pathlib import Path

from trtforge.benchmark.statistics import Timing

COLUMNS = ("name", "batch", "mean_ms", "min_ms", "max_ms", "samples_per_second", "device", "time")


def append(file: Path, name: str, batch: int, timing: Timing, device: str) -> None:
    if not (times := timing.latency_ms or timing.end_to_end_ms):
        return
    figures = (times.mean, times.min, times.max, timing.samples_per_second)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    file.parent.mkdir(parents=True, exist_ok=True)
    earlier = file.read_bytes() if file.exists() else b""
    with file.open("a", encoding="utf-8", newline="") as stream:
        # An editor, or a kill, may have left the last line open.
        stream.write("\n" if earlier and not earlier.endswith(b"\n") else "")
        line = [name, batch, *(f"{figure:.6g}" for figure in figures), device, now]
        csv.writer(stream, lineterminator="\n").writerows([line] if earlier else [COLUMNS, line])
