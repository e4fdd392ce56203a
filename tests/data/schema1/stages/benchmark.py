"""Time one engine."""

from trtforge.project import Cell
from trtforge.steps import benchmark


def main(cell: Cell) -> None:
    with cell.writing(cell.timing) as out:
        benchmark.run(
            cell.settings("benchmark"),
            cell.batch,
            samples=cell.evaluation,
            engine=cell.engine,
            history=cell.history,
            out=out,
        )
