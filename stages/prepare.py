"""Convert the graph for TensorRT, find its batch axes, and split it if need be.

The work is in trtforge.project.steps.prepare.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("prepare")


# Written by trtforge (c725095c8ac1). `trtforge upgrade` renews it.
