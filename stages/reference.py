"""Compute the outputs that engines are compared with.

The work is in trtforge.project.steps.reference.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("reference")


# Written by trtforge (46b27bb05d75). `trtforge upgrade` renews it.
