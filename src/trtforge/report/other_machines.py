"""Several machines' results for one model, in one table."""

from collections.abc import Sequence

from trtforge.report.results import Results, Row
from trtforge.report.text import Table, ms

Others = Sequence[tuple[str, Results]]


def side_by_side(results: Results, others: Others, model: str) -> Table:
    runs = [("this run", results), *(pair for pair in others if model in pair[1].models)]
    weights = results.models[model].source_sha256
    headings, columns = ["Precision", "Batch"], []
    for name, run in runs:
        other = "" if run.models[model].source_sha256 == weights else ", another export"
        device = run.machine.gpu.name if run.machine.gpu else "No GPU"
        headings.append(f"{device}, {run.machine.runtime} ({name}{other})")
        columns.append({(r.batch, r.precision): r for r in run.results if r.model == model})
    cells = dict.fromkeys(cell for column in columns for cell in column)
    lines = [
        [precision, str(batch), *(_cell(column.get((batch, precision))) for column in columns)]
        for batch, precision in sorted(cells, key=lambda cell: cell[0])
    ]
    return Table(headings, lines)


def _cell(row: Row | None) -> str:
    if row is None or row.status == "unsupported":
        return row.status if row else ""
    time = f"{ms(row.latency_ms.median)} ms, " if row.latency_ms else ""
    how = " in emulation" if row.validated_on == "emulation" else ""
    return f"{time}{row.status}{how}{' *' if row.recommended else ''}"
