"""Write the report."""

from trtforge.project import Cell, lineage, revisions
from trtforge.steps import report


def main(cell: Cell) -> None:
    settings = cell.settings("report")
    lineage.check(settings)
    beside = [(name, revisions.stored_results(name)) for name in settings.report.beside]
    with cell.writing(cell.reports) as out:
        report.run(settings, Cell, beside=beside, out=out)
