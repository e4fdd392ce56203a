"""List all that stops the model, and see whether TensorRT imports it whole."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("check")


# Written by trtforge (d6a040feacf5). `trtforge upgrade` renews it.
