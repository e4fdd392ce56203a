"""For auto, find the fastest recipe that is accurate. For other precisions it is idle."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("search")


# Written by trtforge (379a7dc5f9a2). `trtforge upgrade` renews it.
