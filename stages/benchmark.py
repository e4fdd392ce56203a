"""Time one engine."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("benchmark")


# Written by trtforge (03262c7be879). `trtforge upgrade` renews it.
