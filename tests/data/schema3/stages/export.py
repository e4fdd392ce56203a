"""Export a model to ONNX.

The work is in trtforge.steps.export.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("export")


# Written by trtforge (92e7ffb2fd0a). `trtforge upgrade` renews it.
