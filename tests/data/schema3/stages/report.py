"""Write the report.

The work is in trtforge.steps.report.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("report")


# Written by trtforge (d3e711a6174a). `trtforge upgrade` renews it.
