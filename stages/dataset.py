"""Turn the data into calibration and evaluation samples."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("dataset")


# Written by trtforge (85864d44cc42). `trtforge upgrade` renews it.
