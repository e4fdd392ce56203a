"""Bundle the recommended engines.

The work is in trtforge.steps.package.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("package")


# Written by trtforge (c3d5f621fca8). `trtforge upgrade` renews it.
