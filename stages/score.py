"""Try your metric on the reference, and check `scores`. With neither it is idle.

The work is in trtforge.project.steps.score.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("score")


# Written by trtforge (17f1a559a0af). `trtforge upgrade` renews it.
