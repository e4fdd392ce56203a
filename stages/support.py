"""Find what this TensorRT builds at one precision.

The work is in trtforge.project.steps.support.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("support")


# Written by trtforge (a112d3a70040). `trtforge upgrade` renews it.
