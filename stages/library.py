"""Time the model's own library on the GPU."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("library")


# Written by trtforge (da5a639e525d). `trtforge upgrade` renews it.
