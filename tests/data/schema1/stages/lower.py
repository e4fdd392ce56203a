"""Lower the graph to one precision."""

from trtforge.project import Cell
from trtforge.steps import lower


def main(cell: Cell) -> None:
    with cell.writing(cell.lowered) as out:
        lower.run(
            cell.settings("lower"),
            prepared=cell.prepared,
            calibration=cell.calibration,
            support=cell.support,
            out=out,
        )
