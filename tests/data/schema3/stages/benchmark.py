"""Time one engine.

The work is in trtforge.steps.benchmark.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("benchmark")


# Written by trtforge (ff21395a8467). `trtforge upgrade` renews it.
