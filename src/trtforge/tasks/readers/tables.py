"""CSV, JSON Lines and Parquet files, as people and spreadsheets save them."""

import csv
import json
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.inputs import open_text
from trtforge.tasks.readers import delimited
from trtforge.tasks.readers.delimited import QUOTE, Cell, RecordError
from trtforge.tasks.readers.list_cells import parse_cell

Columns = Mapping[str, Sequence[str]]
"""For each field that we want, the headings that it may have. The first field is required."""
Row = tuple[int, dict[str, str]]
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
HEADER_WITHIN, LONGEST_HEADER = 20, 2**16
PARQUET_ROWS = 1024
TEXT_FIELDS = ("text", "text_pair", "question", "context", "target")
"""These hold one text each, which is kept as it is written. Other fields are trimmed."""
Unused = Callable[[str, Iterable[str]], None]
"""Is told a kind of part, such as columns, and those that are not read."""


class NoHeadingError(TrtforgeError):
    """A table lacks the field that is required."""


def read_rows(file: Path, columns: Columns, unused: Unused = lambda *_: None) -> Iterator[Row]:
    """Each row that is not blank, with its line number. A Parquet file's rows count from 1."""
    if file.suffix.lower() == ".parquet":
        return _object_rows(file, _parquet_objects(file), columns, unused)
    return (
        _object_rows(file, _json_objects(file), columns, unused)
        if file.suffix.lower() in (".jsonl", ".ndjson")
        else _csv_rows(file, columns, unused)
    )


def read_headings(file: Path) -> list[str]:
    """The headings of a table of which none is known beforehand."""
    if file.suffix.lower() in (".jsonl", ".ndjson", ".parquet"):
        read = _parquet_objects if file.suffix.lower() == ".parquet" else _json_objects
        return next(([*fields] for _, fields in read(file)), [])
    with open_text(file) as stream:
        top = [line[:LONGEST_HEADER] for line in islice(filter(str.strip, stream), HEADER_WITHIN)]
    # A comma comes last, since it may also be a decimal one.
    for delimiter in "\t;|,":
        rows = [
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in top
        ]
        counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
        usual = statistics.mode([count for count in reversed(counts) if count] or [0])
        if usual > 1 or delimiter == ",":
            # A title above the header has fewer cells. An index's column may have no heading.
            least = max(usual - 1, min(usual, 2))
            return next((row for row, n in zip(rows, counts, strict=True) if n >= least), [])
    return []


def has_header(file: Path, columns: Columns) -> bool:
    """Whether a CSV or TSV file has a heading for the first of these fields."""
    return _find_header(file, columns) is not None


def read_json(file: Path) -> Any:
    """A whole JSON file. An error gives the line."""
    with open_text(file) as stream:
        text = stream.read()
    with explained(f"{file} is not valid JSON.", "Correct it at that line."):
        return json.loads(text)


def plain_heading(heading: str) -> str:
    """A heading in lower case, with `_` between its words."""
    return "_".join(heading.lstrip("\ufeff").lower().replace("-", " ").split())


def _positions(headings: Sequence[str], columns: Columns) -> dict[str, int]:
    plain = list(map(plain_heading, headings))
    found = {
        field: [plain.index(n) for n in names if n in plain] for field, names in columns.items()
    }
    return {field: places[0] for field, places in found.items() if places}


def _others(headings: Sequence[str], places: Mapping[str, int]) -> list[str]:
    return [name for at, name in enumerate(headings) if name.strip() and at not in places.values()]


def _no_heading(where: object, columns: Columns) -> TrtforgeError:
    return NoHeadingError(
        f"{where} has no field named {' or '.join(next(iter(columns.values())))}.",
        f"Name its fields {listed(columns)}; a CSV file does so in a header row.",
    )


@dataclass
class _Header:
    line: int
    text: str
    delimiter: str
    headings: list[str]
    places: dict[str, int]

    def is_repeated_by(self, texts: Sequence[str]) -> bool:
        """As where files were joined. With one column, a text may well be the heading's word."""
        own = [plain_heading(heading) for heading in self.headings if heading.strip()]
        filled = [text for text in texts if text.strip()]
        if not 1 < len(own) == len(filled):
            return False
        return all(
            plain_heading(text) == heading for text, heading in zip(filled, own, strict=True)
        )


def _find_header(file: Path, columns: Columns) -> _Header | None:
    """The line near the top that names the most fields, and the first of several such."""
    with open_text(file) as stream:
        top = [line[:LONGEST_HEADER] for line in islice(stream, HEADER_WITHIN)]
    # A header of one column shows no separator, and then the first of these is taken.
    delimiters = "\t,;|" if file.suffix.lower() == ".tsv" else ",;\t|"
    headers = [
        _Header(number, line, delimiter, cells, places)
        for number, line in enumerate(top, 1)
        for delimiter in delimiters
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if next(iter(columns)) in (places := _positions(cells, columns))
    ]
    return max(headers, key=lambda header: len(header.places), default=None)


def _lines(file: Path, start: int, stop: int | None = None) -> Iterator[str]:
    with open_text(file) as stream:
        yield from islice(stream, start, stop)


def _csv_rows(file: Path, columns: Columns, unused: Unused) -> Iterator[Row]:
    if (header := _find_header(file, columns)) is None:
        raise _no_heading(file, columns)
    unused("columns", _others(header.headings, header.places))
    above = enumerate(_lines(file, 0, header.line - 1), 1)
    skipped = [number for number, text in above if text.strip(",;\t| \r\n")]
    try:
        is_quoted = _uses_quoting(file, header)
        lists = [
            field
            for field in header.places
            if field in TEXT_FIELDS
            and _holds_lists(file, field, _cells(file, header, is_quoted, []))
        ]
        for line, row in _cells(file, header, is_quoted, skipped):
            for field in lists:
                where = f"{file}, line {line},"
                if (value := parse_cell(row[field], where)) is not None:
                    row[field] = _one_text(value, field, where)
            yield line, row
    except RecordError as error:
        raise TrtforgeError(f"{file}, near line {error.line}: {error}.", error.way_out) from None
    unused("lines", map(str, skipped))


def _uses_quoting(file: Path, header: _Header) -> bool:
    delimiter, width = header.delimiter, len(header.headings)
    if delimiter not in delimited.MAY_BE_UNQUOTED or QUOTE in header.text:
        return True
    found = delimited.uses_quoting(_lines(file, header.line), delimiter, header.line + 1, width)
    if found is not None:
        return found
    # Its quotes do not pair up. If its lines are no rows either, parsing it names the fault.
    with_quotes = (line for line in _lines(file, header.line) if QUOTE in line)
    return not all(delimited.is_whole_row(line, delimiter, width) for line in with_quotes)


def _cells(file: Path, header: _Header, is_quoted: bool, skipped: list[int]) -> Iterator[Row]:
    """The rows below the header. The line of each repeated header is added to `skipped`."""
    read = delimited.quoted_records if is_quoted else delimited.unquoted_records
    records = read(_lines(file, header.line), header.delimiter, header.line + 1)
    # Spaces around the headings show that spaces around the cells are only there for the eye.
    written = header.text.rstrip("\r\n").split(header.delimiter)
    before = " " if any(each.startswith(" ") for each in written) else ""
    after = " " if any(each.endswith(" ") for each in written) else ""
    width = len(header.headings)
    for record in records:
        texts = [_unpadded(cell, before, after) for cell in record.cells]
        if any(text.strip() for text in texts[width:]):
            raise RecordError(record.line, f"it has {len(texts)} cells, and the header {width}")
        if header.is_repeated_by(texts):
            skipped.append(record.line)
        elif record.lines[1:] or any(text.strip() for text in texts):
            texts += [""] * width
            row = {field: _trimmed(texts[at], field) for field, at in header.places.items()}
            yield record.line, row


def _unpadded(cell: Cell, before: str, after: str) -> str:
    return cell.text if cell.is_quoted else cell.text.lstrip(before).rstrip(after)


def _holds_lists(file: Path, field: str, rows: Iterable[Row]) -> bool:
    """Whether a column was saved from lists. Among plain texts, `[1, 2]` is one more text."""
    values = (
        parse_cell(row[field], f"{file}, line {line},") for line, row in rows if row[field].strip()
    )
    if field == "target":  # It is usual for only some rows to have several references.
        return any(_is_strings(value) for value in values)
    return all(value is not None for value in values)


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def _one_text(value: list[Any] | dict[Any, Any], field: str, where: str) -> str:
    if not value or (_is_strings(value) and len(value) == 1):
        return "".join(value)
    raise TrtforgeError(
        f"{where} has a {type(value).__name__} as its `{field}`, which must be one text.",
        "Give one text in each row. If the brackets are part of the text, give it as a string "
        "in a JSON Lines file.",
    )


def _json_objects(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            if not line.strip():
                continue
            with explained(
                f"{file}, line {number}, is not a JSON object.", "Write one on each line."
            ):
                fields = dict(json.loads(line).items())
            yield number, fields


def _parquet_objects(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with explained("a Parquet file needs pyarrow.", "Run: pip install 'trtforge[parquet]'"):
        from pyarrow import parquet
    with (
        explained(f"cannot read {file}.", "Save it again as Parquet, or as CSV."),
        parquet.ParquetFile(file) as table,
    ):
        batches = table.iter_batches(PARQUET_ROWS)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _object_rows(
    file: Path, objects: Iterable[tuple[int, dict[str, Any]]], columns: Columns, unused: Unused
) -> Iterator[Row]:
    known: dict[tuple[str, ...], dict[str, int]] = {}
    seen: set[str] = set()
    for number, fields in objects:
        headings, values, where = tuple(fields), list(fields.values()), f"{file}, line {number},"
        if (places := known.get(headings)) is None:
            places = known[headings] = _positions(headings, columns)
            if next(iter(columns)) not in places:
                raise _no_heading(where, columns)
            if others := [name for name in _others(headings, places) if name not in seen]:
                unused("fields", others)
                seen.update(others)
        yield number, {field: _as_cell(values[at], field, where) for field, at in places.items()}


def _as_cell(value: Any, field: str, where: str) -> str:
    if isinstance(value, list | dict):
        is_text = field in TEXT_FIELDS
        return _one_text(value, field, where) if is_text else json.dumps(value, ensure_ascii=False)
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else _trimmed(str(value), field)


def _trimmed(text: str, field: str) -> str:
    return text if field in TEXT_FIELDS else text.strip()


def read_lines(file: Path) -> Iterator[Row]:
    """A row with a `text` for each line that is not blank, which is all of it but its ending."""
    with open_text(file) as stream:
        for number, written in enumerate(stream, 1):
            if written.strip():
                yield number, {"text": written.rstrip("\r\n")}
