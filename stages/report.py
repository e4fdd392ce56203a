"""Write the report."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("report")


# Written by trtforge (a5caeafae401). `trtforge upgrade` renews it.
