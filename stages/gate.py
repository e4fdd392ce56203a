"""Fail unless there is an engine to ship."""

from trtforge.project import Cell
from trtforge.steps import gate


def main(cell: Cell) -> None:
    gate.run(cell.settings("gate"), results=cell.reports)
