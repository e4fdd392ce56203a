"""Lower the graph to one precision.

The work is in trtforge.project.steps.lower.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("lower")


# Written by trtforge (7a9b11c0e81a). `trtforge upgrade` renews it.
