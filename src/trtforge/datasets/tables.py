"""CSV and JSON Lines files, as people and spreadsheets save them."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from trtforge.errors import TrtforgeError, explained, listed

Columns = Mapping[str, Sequence[str]]
"""For each field that we want, the headings that it may have. The first field is required."""
Row = tuple[int, dict[str, str]]
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
HEADER_WITHIN, LONGEST_HEADER = 20, 2**16
csv.field_size_limit(sys.maxsize)
Unused = Callable[[str, Iterable[str]], None]
"""Is told a kind of part, such as columns, and those that are not read."""


def read_rows(file: Path, columns: Columns, unused: Unused = lambda *_: None) -> Iterator[Row]:
    """Each row that is not blank, with its line number."""
    return (
        _json_rows(file, columns, unused)
        if file.suffix.lower() in (".jsonl", ".ndjson")
        else _csv_rows(file, columns, unused)
    )


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeDecodeError:
        raise TrtforgeError(
            f"{file} is not UTF-8 text.", 'Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None


def read_json(file: Path) -> Any:
    """A whole JSON file. An error gives the line."""
    with open_text(file) as stream:
        text = stream.read()
    with explained(f"{file} is not valid JSON.", "Correct it at that line."):
        return json.loads(text)


def _positions(headings: Sequence[str], columns: Columns) -> dict[str, int]:
    plain = ["_".join(heading.lower().replace("-", " ").split()) for heading in headings]
    found = {
        field: [plain.index(n) for n in names if n in plain] for field, names in columns.items()
    }
    return {field: places[0] for field, places in found.items() if places}


def _others(headings: Sequence[str], places: Mapping[str, int]) -> list[str]:
    return [name for at, name in enumerate(headings) if name.strip() and at not in places.values()]


def _no_heading(file: Path, columns: Columns) -> TrtforgeError:
    return TrtforgeError(
        f"{file} has no field named {' or '.join(next(iter(columns.values())))}.",
        f"Name its fields {listed(columns)}; a CSV file does so in a header row.",
    )


def _csv_rows(file: Path, columns: Columns, unused: Unused) -> Iterator[Row]:
    with open_text(file) as stream:
        top = [line[:LONGEST_HEADER] for line in islice(stream, HEADER_WITHIN)]
        headers = [
            (len(places), -number, delimiter, places, cells)
            for number, line in enumerate(top)
            for delimiter in ",;\t|"
            for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if next(iter(columns)) in (places := _positions(cells, columns))
        ]
        if not headers:
            raise _no_heading(file, columns)
        _, above, delimiter, places, headings = max(headers, key=lambda header: header[:2])
        width = len(headings)
        unused("columns", _others(headings, places))
        unused(
            "lines", [str(n) for n, text in enumerate(top[:-above], 1) if text.strip(",;\t| \r\n")]
        )
        stream.seek(0)
        reader = csv.reader(
            islice(stream, 1 - above, None), delimiter=delimiter, skipinitialspace=True,
            quoting=csv.QUOTE_MINIMAL, strict=True,
        )  # fmt: skip
        line = 1 - above
        try:
            for cells in reader:
                line = reader.line_num + 1 - above
                cells = [cell.strip() for cell in cells]
                if any(cells[width:]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {width}")
                if any(cells) and _positions(cells, columns) != places:
                    cells += [""] * width
                    yield line, {field: cells[place] for field, place in places.items()}
        except csv.Error as error:
            raise TrtforgeError(
                f"{file}, near line {line}: {error}.",
                'Put a cell that holds the separator or a quote in "quotes", and double its own.',
            ) from None


def _json_rows(file: Path, columns: Columns, unused: Unused) -> Iterator[Row]:
    seen: set[str] = set()
    with open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            if not line.strip():
                continue
            with explained(
                f"{file}, line {number}, is not a JSON object.", "Write one on each line."
            ):
                headings, values = zip(*json.loads(line).items(), strict=True)
            places = _positions(headings, columns)
            if next(iter(columns)) not in places:
                raise _no_heading(file, columns)
            if others := [name for name in _others(headings, places) if name not in seen]:
                unused("fields", others)
                seen.update(others)
            cells = list(map(_as_cell, values))
            yield number, {field: cells[place] for field, place in places.items()}


def _as_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).strip()
