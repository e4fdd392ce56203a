"""List all that stops the model, and see whether TensorRT imports it whole.

The work is in trtforge.steps.check.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("check")


# Written by trtforge (2707f522b1c0). `trtforge upgrade` renews it.
