"""Export a model to ONNX."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("export")


# Written by trtforge (a71b65223696). `trtforge upgrade` renews it.
