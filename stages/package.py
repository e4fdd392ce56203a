"""Bundle the recommended engines."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("package")


# Written by trtforge (ea6bc7aa14ab). `trtforge upgrade` renews it.
