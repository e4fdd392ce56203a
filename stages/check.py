"""Check that TensorRT can import the model.

The work is in trtforge.steps.check.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("check")


# Written by trtforge (6a0e36d22159). `trtforge upgrade` renews it.
