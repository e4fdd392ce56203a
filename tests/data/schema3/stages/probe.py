"""Check params.yaml, and write the cache key of every other stage."""

from trtforge.project import Cell, probe


def main(cell: Cell) -> None:
    probe.run(cell)


# Written by trtforge (3cd0b584010a). `trtforge upgrade` renews it.
