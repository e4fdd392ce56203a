"""Find what this TensorRT builds at one precision."""

from trtforge.project import Cell
from trtforge.steps import support


def main(cell: Cell) -> None:
    with cell.writing(cell.support) as out:
        support.run(cell.settings("support"), out=out)
