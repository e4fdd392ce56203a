"""Build one engine."""

from trtforge.project import Cell
from trtforge.steps import build


def main(cell: Cell) -> None:
    with cell.writing(cell.engine) as out:
        build.run(cell.settings("build"), cell.model, cell.batch, lowered=cell.lowered, out=out)
