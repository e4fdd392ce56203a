"""Build one engine.

The work is in trtforge.project.steps.build.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("build")


# Written by trtforge (02f7e8cae5bd). `trtforge upgrade` renews it.
