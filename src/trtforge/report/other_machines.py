"""Several machines' results for one model, in one table."""

from collections.abc import Sequence

from trtforge.report.figures import ms
from trtforge.report.results import Results, Row
from trtforge.report.tables import Figure, Table, figure

Others = Sequence[tuple[str, Results]]


def side_by_side(results: Results, others: Others, model: str) -> Table:
    """A column for each run, and a line for each cell that any of them has."""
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
        [
            precision,
            figure(batch, str),
            *(_cell(column.get((batch, precision))) for column in columns),
        ]
        for batch, precision in sorted(cells, key=lambda cell: cell[0])
    ]
    return Table(headings, lines)


def _cell(row: Row | None) -> str:
    if row is None or row.status == "unsupported":
        return row.status if row else ""
    time = f"{ms(row.latency_ms.median)} ms, " if row.latency_ms else ""
    where = " in emulation" if row.validated_on == "emulation" else ""
    text = f"{time}{row.verdict}{where}{' *' if row.recommended else ''}"
    return Figure(text, row.latency_ms.median) if row.latency_ms else text
