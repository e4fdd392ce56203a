"""Write the report.

The work is in trtforge.project.steps.report.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("report")


# Written by trtforge (9cdb79f44881). `trtforge upgrade` renews it.
