"""Turn the data into calibration and evaluation samples.

The work is in trtforge.project.steps.dataset.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("dataset")


# Written by trtforge (6fb1cd35be80). `trtforge upgrade` renews it.
