"""Compare one engine with the reference.

The work is in trtforge.steps.validate.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("validate")


# Written by trtforge (1a2ba1434eae). `trtforge upgrade` renews it.
