"""Turn the data into calibration and evaluation samples."""

from trtforge.project import Cell
from trtforge.steps import dataset


def main(cell: Cell) -> None:
    with cell.writing(cell.dataset) as out:
        dataset.run(cell.settings("dataset"), export=cell.export, out=out)
