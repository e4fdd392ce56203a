"""Compare one engine with the reference."""

from trtforge.project import Cell
from trtforge.steps import validate


def main(cell: Cell) -> None:
    with cell.writing(cell.validation) as out:
        validate.run(
            cell.settings("validate"),
            cell.batch,
            dataset=cell.dataset,
            prepared=cell.prepared,
            reference=cell.reference,
            lowered=cell.lowered,
            engine=cell.engine,
            out=out,
        )
