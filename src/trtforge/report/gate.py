"""Whether the results are fit to ship."""

import textwrap
from collections.abc import Sequence

from trtforge.config.release import Gate
from trtforge.report.results import Results, Row
from trtforge.report.text import next_step
from trtforge.validate.findings import Accuracy


def over_budget(row: Row, budgets: Gate) -> str | None:
    """Which of the user's budgets a passing cell misses. One that was not measured is missed."""
    if budgets.require_engine and row.validated_on != "engine":
        return "It was validated only by emulation, and gate.require_engine is set. Run on a GPU."
    if most := budgets.max_latency_ms:
        if row.latency_ms is None:
            return "It was not timed, and gate.max_latency_ms is set. Run on a GPU."
        if row.latency_ms.median > most:
            return f"It takes {row.latency_ms.median:.3f} ms, and gate.max_latency_ms is {most:g}."
    size = (row.engine_bytes or 0) / 2**20
    if budgets.max_engine_mib and size > budgets.max_engine_mib:
        return f"It is {size:.1f} MiB, and gate.max_engine_mib is {budgets.max_engine_mib:g}."
    accuracy = row.accuracy or Accuracy()
    figures = {
        "max_relative_error": accuracy.relative_error,
        "min_agreement": accuracy.agreement,
        "min_top1": accuracy.top1 and accuracy.top1.actual,
        "max_top1_drop": accuracy.top1 and -accuracy.top1.change,
    }
    for key, figure in figures.items():
        if (limit := getattr(budgets, key)) is None:
            continue
        if figure is None:
            return f"gate.{key} is set, and this model and its data give no such figure."
        if round(figure - limit if key.startswith("max") else limit - figure, 12) > 0:
            return f"It gives {figure:.4g}, and gate.{key} is {limit:g}."
    return None


def fault(row: Row, budgets: Gate) -> str | None:
    """Why a cell is not fit to ship."""
    if row.status == "passed":
        return over_budget(row, budgets)
    return f"{row.reason}\n{next_step(row)}".strip()


def closed_by(rows: Sequence[Row], budgets: Gate) -> list[str]:
    """Each cell's fault, if every cell of one model and batch size has one."""
    faults = [(row.precision, fault(row, budgets)) for row in rows]
    return [f"{name}: {why}" for name, why in faults] if all(why for _, why in faults) else []


def failures(results: Results, budgets: Gate) -> list[str]:
    found = []
    for (model, batch), rows in results.groups().items():
        if faults := closed_by(rows, budgets):
            found.append(f'Model "{model}" has no engine to ship at batch size {batch}.')
            found += [textwrap.indent(text, "  ") for text in faults]
    return found
