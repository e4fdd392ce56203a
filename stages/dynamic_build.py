"""With a dynamic profile, build one engine for all batch sizes. Otherwise it is idle."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("dynamic_build")


# Written by trtforge (d1a55259a8b8). `trtforge upgrade` renews it.
