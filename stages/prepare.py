"""Convert the graph for TensorRT, find its batch axes, and split it if need be."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("prepare")


# Written by trtforge (e8c57303bb4a). `trtforge upgrade` renews it.
