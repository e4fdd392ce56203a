"""Compare one engine with the reference.

The work is in trtforge.project.steps.validate.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("validate")


# Written by trtforge (b4ac77746594). `trtforge upgrade` renews it.
