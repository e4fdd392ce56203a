"""Fail unless there is an engine to ship."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("gate")


# Written by trtforge (1c4e14328811). `trtforge upgrade` renews it.
