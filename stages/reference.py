"""Compute the outputs that engines are compared with."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("reference")


# Written by trtforge (e91295647d3e). `trtforge upgrade` renews it.
