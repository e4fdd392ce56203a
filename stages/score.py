"""Try your metric on the reference, and check `scores`. With neither it is idle."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("score")


# Written by trtforge (8e4b281dee1f). `trtforge upgrade` renews it.
