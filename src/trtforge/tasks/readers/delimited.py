"""The cells of a CSV or TSV file, with the quotes and spaces that belong to them."""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

QUOTE = '"'
MAY_BE_UNQUOTED = ("\t", "|")
"""Files with these separators are often written by joining the cells, with no quoting at all."""


class Cell(NamedTuple):
    """A cell's text. One that is not quoted has the spaces around it."""

    text: str
    is_quoted: bool


@dataclass
class Record:
    """A row, which lies on several lines if a quoted cell holds line breaks."""

    line: int
    lines: list[str]
    cells: list[Cell]


class RecordError(Exception):
    """A row that cannot be read, with its first line and the way out."""

    def __init__(self, line: int, cause: str, way_out: str = "") -> None:
        super().__init__(cause)
        self.line = line
        self.way_out = way_out or (
            'Put a cell that holds the separator or a quote in "quotes", and double its own.'
        )


def quoted_records(lines: Iterable[str], delimiter: str, first_line: int) -> Iterator[Record]:
    """Rows as RFC 4180 has them. Spaces may come before an opening quote."""
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = first_line + reader.line_num
        # The limit on a cell's length is that of the whole process, so it is put back.
        limit = csv.field_size_limit(sys.maxsize)
        try:
            texts = next(reader, None)
        except csv.Error as error:
            raise RecordError(line, str(error)) from None
        finally:
            csv.field_size_limit(limit)
        if texts is None:
            return
        yield Record(line, taken.copy(), _as_written(texts, "".join(taken)))
        taken.clear()


def unquoted_records(lines: Iterable[str], delimiter: str, first_line: int) -> Iterator[Record]:
    """A row for each line, in which a quote is a character like any other."""
    for number, line in enumerate(lines, first_line):
        yield Record(number, [line], [Cell(text, False) for text in _split(line, delimiter)])


def uses_quoting(lines: Iterable[str], delimiter: str, first_line: int, width: int) -> bool | None:
    """Whether the quotes in a TSV file enclose cells, or else are part of its texts.

    None if the file cannot be parsed with quoting. One that reads well both ways is refused.
    """
    has_bare = has_doubled = needs_quoting = False
    all_quoted, merged = True, None
    try:
        for record in quoted_records(lines, delimiter, first_line):
            quoted = [cell.text for cell in record.cells if cell.is_quoted]
            has_bare |= any(QUOTE in cell.text for cell in record.cells if not cell.is_quoted)
            has_doubled |= any(QUOTE in text for text in quoted)
            all_quoted &= bool(quoted) or not record.cells
            if record.lines[1:] or any(delimiter in text for text in quoted):
                if all(is_whole_row(line, delimiter, width) for line in record.lines):
                    merged = merged or record
                else:
                    needs_quoting = True
    except RecordError:
        return None
    if merged is None:
        return needs_quoting or has_doubled or not has_bare
    # Some quoted cell could also be whole rows, between two quotes that are part of their texts.
    if needs_quoting and not has_bare:
        return True
    if width == 1 and not has_bare and (has_doubled or all_quoted):
        return True
    if not (needs_quoting or has_doubled) and (has_bare or width > 1):
        return False
    last = merged.line + len(merged.lines) - 1
    raise RecordError(
        merged.line,
        f"the quote there and the one on line {last} may enclose one cell, or be part of two texts",
        "If they enclose a cell, put the headings in quotes too. If not, save the table as CSV "
        "or JSON Lines.",
    )


def is_whole_row(line: str, delimiter: str, width: int) -> bool:
    """Whether a line has a cell for each column when its quotes are taken as characters."""
    texts = _split(line, delimiter)
    has_surplus = any(text.strip() for text in texts[width:])
    return len(texts) >= width and not has_surplus and bool(texts[0].strip(QUOTE))


def _split(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\r\n").split(delimiter)


def _as_written(texts: Sequence[str], written: str) -> list[Cell]:
    """The csv module does not say which cells were quoted, or which spaces it skipped."""
    cells, start = [], 0
    for text in texts:
        position = start
        while written.startswith(" ", position):
            position += 1
        if written.startswith(QUOTE, position):
            cells.append(Cell(text, True))
            position += text.count(QUOTE) + 2
        else:
            cells.append(Cell(written[start:position] + text, False))
        start = position + len(text) + 1
    return cells
