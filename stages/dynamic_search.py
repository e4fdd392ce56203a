"""For auto with a dynamic profile, search once for all batch sizes. Otherwise it is idle."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("dynamic_search")


# Written by trtforge (9796e1495325). `trtforge upgrade` renews it.
