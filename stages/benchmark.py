"""Time one engine.

The work is in trtforge.project.steps.benchmark.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("benchmark")


# Written by trtforge (d98aa56a02f4). `trtforge upgrade` renews it.
