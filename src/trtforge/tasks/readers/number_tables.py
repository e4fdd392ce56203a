"""Tables whose columns are a model's features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.tensors import Array
from trtforge.tasks.readers.folders import check_count
from trtforge.tasks.readers.numbers import has_decimal_commas, number_in
from trtforge.tasks.readers.tables import (
    Columns,
    Row,
    Unused,
    plain_heading,
    read_headings,
    read_rows,
)

MISSING = {"", "?", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"}
"""How spreadsheets, pandas, R and databases write a missing value."""


@dataclass
class NumberTable:
    """The features of each row, and its other cells."""

    values: Array
    """`[rows, features]`."""
    rows: list[Row]
    """Each row's line, and the cells of the further fields that were asked for."""


def column_names(file: Path) -> list[str]:
    """The headings, each of which must name one column. One that pandas leaves out is not given."""
    names = [name.strip() for name in read_headings(file) if name.strip()]
    is_numbered = names == [str(number) for number in range(len(names))]
    if not names or (not is_numbered and all(number_in(n, True) is not None for n in names)):
        raise TrtforgeError(
            f"{file} has no header row.", "Name each column in the first row, the label's `label`."
        )
    plain = list(map(plain_heading, names))
    if len({*plain}) < len(plain):
        twice = [name for name, own in zip(names, plain, strict=True) if plain.count(own) > 1]
        raise TrtforgeError(f"{file} has columns of one name: {listed(twice)}.", "Rename them.")
    return names


def read_numbers(
    file: Path, features: Sequence[str], further: Columns, unused: Unused, missing: bool = False
) -> NumberTable:
    """The columns with these headings, in this order, wherever they stand in the file.

    With `missing`, a cell that is empty or says so is NaN.
    """
    present = {plain_heading(name) for name in column_names(file)}
    if lacking := [name for name in features if plain_heading(name) not in present]:
        raise TrtforgeError(f"{file} has no column {listed(lacking)}.", "Give every feature.")
    fields: Mapping[str, Sequence[str]] = {
        f"feature {number}": (plain_heading(name),) for number, name in enumerate(features)
    }
    commas = has_decimal_commas(
        row.get(f, "") for _, row in read_rows(file, fields) for f in fields
    )
    values, rows = [], list[Row]()
    for line, row in read_rows(file, {**fields, **further}, unused):
        cells = [row.pop(field, "") for field in fields]
        numbers = [
            np.nan if missing and cell.lower() in MISSING else number_in(cell, commas)
            for cell in cells
        ]
        if None in numbers:
            at = numbers.index(None)
            found = f'"{cells[at][:40]}"' if cells[at] else "nothing"
            raise TrtforgeError(
                f'{file}, line {line}, has {found} under "{features[at]}", which is no number.',
                "Give numbers such as 1234.5, as the model takes them: encode categories, and fill "
                "in what is missing. For a table of texts, set `tokenizer`.",
            )
        values.append(np.array(numbers))
        rows.append((line, row))
        check_count(len(rows), file)
    return NumberTable(np.reshape(values, (len(rows), len(features))), rows)
