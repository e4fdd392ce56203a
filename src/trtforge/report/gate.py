"""Whether the results are fit to ship."""

import textwrap
from collections.abc import Sequence
from typing import Any

from trtforge.core.config.release import Gate
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.wording import beside
from trtforge.report.results import Results, Row
from trtforge.report.text import next_step


def over_budget(row: Row, budgets: Gate) -> list[str]:
    """Each of the gate's budgets that a cell misses. One that was not measured is missed."""
    accuracy = row.accuracy or Accuracy()
    missed = list(accuracy.model_faults)
    if budgets.require_engine and row.validated_on != "engine":
        missed.append(
            "It was validated only by emulation, and gate.require_engine is set. Run on a GPU."
        )
    figures: dict[str, tuple[Any, str]] = {
        "max_latency_ms": (row.latency_ms and row.latency_ms.median, "It takes {} ms"),
        "max_engine_mib": ((row.engine_bytes or 0) / 2**20, "It is {} MiB"),
        "max_relative_error": (accuracy.relative_error, "Its relative error is {}"),
        "min_agreement": (accuracy.any_agreement, "Its agreement is {}"),
        "min_top1": (accuracy.top1 and accuracy.top1.actual, "Its top-1 is {}%"),
        "max_top1_drop": (accuracy.top1 and -accuracy.top1.change, "Its top-1 drops by {} points"),
    }
    for key, (figure, words) in figures.items():
        if (limit := getattr(budgets, key)) is None:
            continue
        if figure is None and key == "max_latency_ms":
            missed.append("It was not timed, and gate.max_latency_ms is set. Run on a GPU.")
        elif figure is None:
            missed.append(f"gate.{key} is set, and this model and its data give no such figure.")
        elif round(figure - limit if key.startswith("max") else limit - figure, 12) > 0:
            shown, bound = beside(figure, limit)
            missed.append(f"{words.format(shown)}, and gate.{key} is {bound}.")
    return missed


def fault(row: Row, budgets: Gate) -> str | None:
    """Why a cell is not fit to ship."""
    if row.status == "passed":
        return " ".join(over_budget(row, budgets)) or None
    faults = row.accuracy.model_faults if row.accuracy else []
    return "\n".join(filter(None, [*faults, row.reason, next_step(row)]))


def closed_by(rows: Sequence[Row], budgets: Gate) -> list[str]:
    """Each cell's fault, if every cell of one model and batch size has one."""
    faults = [(row.precision, fault(row, budgets)) for row in rows]
    return [f"{name}: {why}" for name, why in faults] if all(why for _, why in faults) else []


def failures(results: Results, budgets: Gate) -> list[str]:
    """Why the gate is closed. Empty if it is open."""
    found = []
    for (model, batch), rows in results.groups().items():
        if faults := closed_by(rows, budgets):
            found.append(f'Model "{model}" has no engine to ship at batch size {batch}.')
            found += [textwrap.indent(text, "  ") for text in faults]
    return found
