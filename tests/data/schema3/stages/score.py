"""Try your metric on the reference, and check `scores`. With neither it is idle.

The work is in trtforge.steps.score.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("score")


# Written by trtforge (36cedb90881b). `trtforge upgrade` renews it.
