"""Time the model in ONNX Runtime on the CPU.

The work is in trtforge.steps.baseline.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("baseline")


# Written by trtforge (f878ff7db765). `trtforge upgrade` renews it.
