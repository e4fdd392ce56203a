"""Build one engine.

The work is in trtforge.steps.build.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("build")


# Written by trtforge (05783a9a6729). `trtforge upgrade` renews it.
