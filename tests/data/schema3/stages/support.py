"""Find what this TensorRT builds at one precision.

The work is in trtforge.steps.support.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("support")


# Written by trtforge (e37e58271fdc). `trtforge upgrade` renews it.
