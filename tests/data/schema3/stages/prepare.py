"""Convert the graph for TensorRT, find its batch axes, and split it if need be.

The work is in trtforge.steps.prepare.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("prepare")


# Written by trtforge (8cb83979bda2). `trtforge upgrade` renews it.
