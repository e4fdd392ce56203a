"""Compare the fp32 program's answers with those of the model's own library."""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("parity")


# Written by trtforge (a1b37cef8ae2). `trtforge upgrade` renews it.
