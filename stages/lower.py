"""Lower the graph to one precision."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("lower")


# Written by trtforge (47cef84ce439). `trtforge upgrade` renews it.
