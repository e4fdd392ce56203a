"""Fail unless each model has an engine to ship at each batch size."""

from pathlib import Path

from trtforge.config.settings import GateSettings
from trtforge.errors import TrtforgeError
from trtforge.report.gate import failures
from trtforge.report.results import Results


def run(settings: GateSettings, *, results: Path) -> None:
    if found := failures(Results.load(results), settings.budgets):
        raise TrtforgeError("the gate is closed.", *found)
    print("Every model has a passing engine at every batch size.")
