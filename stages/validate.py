"""Compare one engine with the reference."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("validate")


# Written by trtforge (b9af0d3ecbe1). `trtforge upgrade` renews it.
