"""Fail unless each model has an engine to ship at each batch size."""

from pathlib import Path

from trtforge.core.config.fields import Settings
from trtforge.core.config.release import Gate
from trtforge.core.errors import GateClosedError
from trtforge.core.logs import log
from trtforge.core.stored import sha256
from trtforge.report.gate import failures
from trtforge.report.results import Results


class GateSettings(Settings):
    """The budgets that an engine must meet to ship."""

    budgets: Gate


def run(settings: GateSettings, *, results: Path, out: Path) -> None:
    """Write the checksum of the report that passed."""
    if found := failures(Results.load(results), settings.budgets):
        error = GateClosedError("the gate is closed.", *found)
        error.problems = found
        raise error
    (out / "passed").write_text(sha256(results / Results.FILE) + "\n")
    log.info("Every model has a passing engine at every batch size.")
