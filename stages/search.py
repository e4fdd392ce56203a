"""For auto, find the fastest recipe that is accurate. For other precisions it is idle.

The work is in trtforge.project.steps.search.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("search")


# Written by trtforge (9205a5e8f700). `trtforge upgrade` renews it.
