"""Compute the outputs that engines are compared with."""

from trtforge.project import Cell
from trtforge.steps import reference


def main(cell: Cell) -> None:
    with cell.writing(cell.reference) as out:
        reference.run(
            cell.settings("reference"),
            export=cell.export,
            dataset=cell.dataset,
            prepared=cell.prepared,
            out=out,
        )
