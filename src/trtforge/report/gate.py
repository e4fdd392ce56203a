"""Whether the results are fit to ship."""

import textwrap

from trtforge.config.params import Gate
from trtforge.report.results import Results, Row
from trtforge.report.words import next_step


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
    return None


def failures(results: Results, budgets: Gate) -> list[str]:
    found = []
    for (model, batch), rows in results.groups().items():
        faults = [
            over_budget(row, budgets)
            if row.status == "passed"
            else f"{row.reason}\n{next_step(row)}"
            for row in rows
        ]
        if all(faults):
            found.append(f'Model "{model}" has no engine to ship at batch size {batch}.')
            found += [
                textwrap.indent(f"{row.precision}: {fault}".strip(), "  ")
                for row, fault in zip(rows, faults, strict=True)
            ]
    return found
