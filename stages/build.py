"""Build one engine, or copy the dynamic one."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("build")


# Written by trtforge (836389c084bc). `trtforge upgrade` renews it.
