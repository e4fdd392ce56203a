"""Fail unless there is an engine to ship."""

from trtforge.project import Cell
from trtforge.steps import gate


def main(cell: Cell) -> None:
    with cell.writing(cell.gate) as out:
        gate.run(cell.settings("gate"), results=cell.reports, out=out)
