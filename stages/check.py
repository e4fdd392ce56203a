"""List all that stops the model, and see whether TensorRT imports it whole.

The work is in trtforge.project.steps.check.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("check")


# Written by trtforge (a304e5329b9c). `trtforge upgrade` renews it.
