"""Bundle the recommended engines.

The work is in trtforge.project.steps.package.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("package")


# Written by trtforge (8dd3147bb363). `trtforge upgrade` renews it.
