"""Repair the graph, and find its batch axes."""

from trtforge.project import Cell
from trtforge.steps import prepare


def main(cell: Cell) -> None:
    with cell.writing(cell.prepared) as out:
        prepare.run(
            cell.settings("prepare"),
            export=cell.export,
            check=cell.check,
            calibration=cell.calibration,
            out=out,
        )
