"""Export a model to ONNX.

The work is in trtforge.project.steps.export.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("export")


# Written by trtforge (a41b2b51683b). `trtforge upgrade` renews it.
