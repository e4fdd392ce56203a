"""Turn the data into calibration and evaluation samples.

The work is in trtforge.steps.dataset.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("dataset")


# Written by trtforge (02c7352f45e2). `trtforge upgrade` renews it.
