"""What the report may know of the parameters."""

from trtforge.core.config.fields import Settings
from trtforge.core.config.release import Gate, Report
from trtforge.core.config.timing import Benchmark
from trtforge.core.records.hardware import Machine
from trtforge.report.source import ModelSource


class ReportSettings(Settings):
    """The settings of the report stage."""

    models: list[str]
    sources: dict[str, ModelSource] = {}
    precisions: list[str]
    batch_sizes: list[int]
    machine: Machine
    method: Benchmark
    budgets: Gate
    report: Report
    allow_emulated: bool = False
    versions: dict[str, str]
    notes: list[str] = []
    """About the project as a whole."""
    inputs_digest: str
    """The checksum of every other stage's key, by which a stale report is known."""
