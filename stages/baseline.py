"""Time the model in ONNX Runtime on the CPU."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("baseline")


# Written by trtforge (91ea449adaa7). `trtforge upgrade` renews it.
