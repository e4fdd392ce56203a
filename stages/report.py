"""Write the report."""

from trtforge.project import Cell
from trtforge.steps import report


def main(cell: Cell) -> None:
    with cell.writing(cell.reports) as out:
        report.run(cell.settings("report"), Cell, out=out)
