"""Export a model to ONNX."""

from trtforge.project import Cell
from trtforge.steps import export


def main(cell: Cell) -> None:
    with cell.writing(cell.export) as out:
        export.run(cell.settings("export"), out=out)
