"""For auto, find the fastest recipe that is accurate. For other precisions it is idle.

The work is in trtforge.steps.search.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("search")


# Written by trtforge (89acb6f2131b). `trtforge upgrade` renews it.
