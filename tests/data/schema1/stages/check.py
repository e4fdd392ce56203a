"""Check that TensorRT can import the model."""

from trtforge.project import Cell
from trtforge.steps import check


def main(cell: Cell) -> None:
    with cell.writing(cell.check) as out:
        check.run(cell.settings("check"), export=cell.export, out=out)
