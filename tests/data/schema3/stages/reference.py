"""Compute the outputs that engines are compared with.

The work is in trtforge.steps.reference.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("reference")


# Written by trtforge (2df50e609e46). `trtforge upgrade` renews it.
