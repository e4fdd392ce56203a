"""Fail unless there is an engine to ship.

The work is in trtforge.project.steps.gate.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("gate")


# Written by trtforge (744a0f618815). `trtforge upgrade` renews it.
