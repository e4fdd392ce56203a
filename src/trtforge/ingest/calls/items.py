"""The items that the user's `call` is given."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from trtforge.core import usercode
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.inputs import existing, files_under
from trtforge.tasks.readers import tables

TABLES = (".csv", ".tsv", ".parquet")


def read_items(data: str) -> Iterator[Any]:
    """Yield a folder's files as paths, a table's or an array's rows, or a function's values."""
    if usercode.is_reference(data):
        with explained(f"{data} failed.", "It takes no arguments, and yields the items."):
            yield from usercode.load_function(data)()
        return
    path = existing(data, "the data")
    suffix = path.suffix.lower()
    if path.is_dir():
        yield from map(str, files_under(path))
    elif suffix == ".txt":
        yield from (row["text"] for _, row in tables.read_lines(path))
    elif suffix in TABLES:
        headings = [heading for heading in tables.read_headings(path) if heading.strip()]
        columns = {heading.strip(): (tables.plain_heading(heading),) for heading in headings}
        yield from (_bare(row) for _, row in tables.read_rows(path, columns))
    elif suffix in (".jsonl", ".ndjson"):
        way_out = "Each line must hold one JSON value."
        with explained(f"cannot read {path}.", way_out), tables.open_text(path) as lines:
            yield from (_bare(json.loads(line)) for line in lines if line.strip())
    elif suffix in (".npy", ".npz"):
        way_out = "Save it again with NumPy, with as many rows in each array."
        with explained(f"cannot read {path}.", way_out):
            arrays = {"": np.load(path, mmap_mode="r")} if suffix == ".npy" else {**np.load(path)}
            for rows in zip(*arrays.values(), strict=True):
                yield _bare(dict(zip(arrays, map(np.array, rows), strict=True)))
    else:
        raise TrtforgeError(
            f"the data {data} is of no kind that `call` takes.",
            f"Give a folder, module:function, or a file that ends in {' '.join(TABLES)} .txt "
            ".jsonl .npy or .npz.",
        )


def _bare(row: Any) -> Any:
    """A row with one field is that field's value."""
    return next(iter(row.values())) if isinstance(row, dict) and len(row) == 1 else row
