"""Lower the graph to one precision.

The work is in trtforge.steps.lower.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("lower")


# Written by trtforge (dc788e884252). `trtforge upgrade` renews it.
