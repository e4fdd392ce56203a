"""Bundle the recommended engines."""

from trtforge.project import Cell
from trtforge.steps import package


def main(cell: Cell) -> None:
    with cell.writing(cell.package) as out:
        package.run(cell.settings("package"), Cell, results=cell.reports, gate=cell.gate, out=out)
