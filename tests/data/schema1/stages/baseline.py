"""Time the model in ONNX Runtime."""

from trtforge.project import Cell
from trtforge.steps import baseline


def main(cell: Cell) -> None:
    with cell.writing(cell.baseline) as out:
        baseline.run(
            cell.settings("baseline"),
            cell.model,
            cell.batch,
            samples=cell.evaluation,
            prepared=cell.prepared,
            history=cell.history,
            out=out,
        )
