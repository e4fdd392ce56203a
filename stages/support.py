"""Find what this TensorRT builds at one precision."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("support")


# Written by trtforge (615e015780b7). `trtforge upgrade` renews it.
