"""Fail unless each model has an engine to ship at each batch size."""

from pathlib import Path

from trtforge.config.settings import GateSettings
from trtforge.errors import TrtforgeError
from trtforge.report.gate import failures
from trtforge.report.results import Results
from trtforge.stored import sha256


def run(settings: GateSettings, *, results: Path, out: Path) -> None:
    if found := failures(Results.load(results), settings.budgets):
        raise TrtforgeError("the gate is closed.", *found)
    (out / "passed").write_text(sha256(results / Results.FILE) + "\n")
    print("Every model has a passing engine at every batch size.")
