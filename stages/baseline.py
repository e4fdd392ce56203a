"""Time the model in ONNX Runtime on the CPU.

The work is in trtforge.project.steps.baseline.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("baseline")


# Written by trtforge (d622f9e2ad23). `trtforge upgrade` renews it.
