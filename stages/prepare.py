"""Convert the graph to a form that TensorRT takes, and find its batch axes.

The work is in trtforge.steps.prepare.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("prepare")


# Written by trtforge (24b22524cad9). `trtforge upgrade` renews it.
