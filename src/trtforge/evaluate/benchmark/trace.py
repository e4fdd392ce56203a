"""The times of every launch in a timed run."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from trtforge.evaluate.benchmark.statistics import summarize

TIMES = "times.json"
UNSTEADY = 0.025
HOST_BOUND = 0.8


@dataclass
class Trace:
    """The times of each launch in one timed run."""

    gpu_ms: list[float] = field(default_factory=list)
    gpu_start_ms: list[float] = field(default_factory=list)
    enqueue_ms: list[float] = field(default_factory=list)
    enqueue_start_ms: list[float] = field(default_factory=list)
    seconds: float = 0.0

    def warnings(self) -> list[str]:
        """Signs that these times are unsteady, or are the host's and not the GPU's."""
        latency, found = summarize(self.gpu_ms), []
        if latency.variation > UNSTEADY:
            found.append(f"GPU times vary by more than {UNSTEADY:.1%} of their mean.")
        if statistics.median(self.enqueue_ms) > HOST_BOUND * latency.median:
            found.append("The host can barely launch the engine as fast as the GPU runs it.")
        return found

    def export(self, file: Path) -> None:
        """In the format of trtexec's --exportTimes. With no transfers, those take no time."""
        launches = zip(
            self.enqueue_start_ms, self.enqueue_ms, self.gpu_start_ms, self.gpu_ms, strict=True
        )
        entries = [
            {"startEnqMs": queued, "endEnqMs": queued + queuing}
            | dict.fromkeys(("startH2dMs", "endH2dMs", "startComputeMs"), start)
            | dict.fromkeys(("endComputeMs", "startD2hMs", "endD2hMs"), start + ms)
            | {"h2dMs": 0, "computeMs": ms, "d2hMs": 0, "latencyMs": ms}
            for queued, queuing, start, ms in launches
        ]
        file.write_text(json.dumps(entries))
