"""Fail unless there is an engine to ship.

The work is in trtforge.steps.gate.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("gate")


# Written by trtforge (c445f7db5c79). `trtforge upgrade` renews it.
