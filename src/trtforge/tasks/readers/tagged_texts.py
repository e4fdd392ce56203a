"""Sentences with a tag for each word: CoNLL columns, or a table whose cells are lists."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.inputs import open_text
from trtforge.tasks.readers.list_cells import parse_cell
from trtforge.tasks.readers.tables import Unused, has_header, read_rows
from trtforge.tasks.tags import TAG, tag_parts

COLUMNS = {"tokens": ("tokens", "words"), "tags": ("tags", "ner_tags", "labels"), "id": ("id",)}
SNIFFED_LINES = 5000
SPACES = " \t\r\n"
"""What parts CoNLL columns. Other white space, such as a no-break space, may be in a word."""
Sentence = tuple[int, list[str], list[Any] | None, Any]
"""Its line, words, tags and id."""


def read_sentences(file: Path, kinds: set[str], unused: Unused) -> Iterator[Sentence]:
    """The sentences of a file. `kinds` are the model's entities, which show the column of tags."""
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return _json(file, unused)
    return (
        _table(file, unused)
        if file.suffix.lower() == ".parquet" or _is_table(file)
        else _conll(file, kinds)
    )


def _is_table(file: Path) -> bool:
    """A .tsv file may also hold CoNLL columns, so a list must follow the header."""
    if file.suffix.lower() not in (".csv", ".tsv") or not has_header(file, COLUMNS):
        return False
    with open_text(file) as stream:
        return any(re.search(r"""\[\s*['"]""", line) for line in islice(stream, SNIFFED_LINES))


def _table(file: Path, unused: Unused) -> Iterator[Sentence]:
    for line, row in read_rows(file, COLUMNS, unused):
        yield _sentence(file, line, row["tokens"], row.get("tags") or None, row.get("id") or None)


def _json(file: Path, unused: Unused) -> Iterator[Sentence]:
    with open_text(file) as stream:
        for number, line in ((n, line) for n, line in enumerate(stream, 1) if line.strip()):
            with explained(f"{file}, line {number}, is not a JSON object.", "Write one a line."):
                row = {key.strip().lower(): value for key, value in json.loads(line).items()}
            words, tags, name = (
                next((row.pop(name) for name in names if name in row), None)
                for names in COLUMNS.values()
            )
            unused("fields", row)
            yield _sentence(file, number, words, tags, name)


def _sentence(file: Path, line: int, words: Any, tags: Any, name: Any) -> Sentence:
    """The words and the tags are each a list, or a cell that holds one."""
    where, has_tags = f"{file}, line {line},", tags is not None
    words, tags = (parse_cell(e, where) if isinstance(e, str) else e for e in (words, tags))
    if not (words and isinstance(words, list)):
        raise TrtforgeError(f"{where} has no list of `tokens`.", "Add it.")
    if has_tags and not (isinstance(tags, list) and len(tags) == len(words)):
        raise TrtforgeError(
            f"{where} has {len(words)} tokens, and not as many tags.",
            "Give a list with one tag for each token.",
        )
    return line, list(map(str, words)), tags, name


def _conll(file: Path, kinds: set[str]) -> Iterator[Sentence]:
    def cells(line: str) -> list[str]:
        if not line.strip():
            return []
        # A word that is itself a space comes before the first tab.
        if "\t" in line.strip(SPACES) or line.startswith(" \t"):
            return [cell.strip(SPACES) for cell in line.split("\t")]
        return re.split(r" +", line.strip(SPACES))

    with open_text(file) as stream:
        top = (line for line in islice(stream, SNIFFED_LINES) if line.strip() and line[0] != "#")
        word, tag = _columns(list(map(cells, top)), kinds, file)
        stream.seek(0)
        rows: list[tuple[int, list[str]]] = []
        for number, line in enumerate(_and_a_blank(stream), 1):
            row = cells(line)
            has_tag = tag is not None and len(row) > tag and _is_tag(row[tag], kinds)
            is_remark = line.startswith("#") and not (has_tag and word == 0 and "=" not in row)
            if any(row) and not (is_remark or line.startswith("-DOCSTART-")):
                if len(row) <= word or (tag is not None and not has_tag):
                    raise TrtforgeError(
                        f'{file}, line {number}: "{line.strip()[:80]}" is not a word with its tag.',
                        "Give it the columns of the other lines, with a tag such as O or B-PER.",
                    )
                rows.append((number, row))
            elif rows and not any(row):
                tags = None if tag is None else [each[tag] for _, each in rows]
                yield rows[0][0], [each[word] for _, each in rows], tags, None
                rows = []


def _and_a_blank(lines: Iterable[str]) -> Iterator[str]:
    yield from lines
    yield ""


def _is_tag(text: str, kinds: set[str]) -> bool:
    return text.upper() == "O" or text in kinds or TAG.fullmatch(text) is not None


def _columns(rows: list[list[str]], kinds: set[str], file: Path) -> tuple[int, int | None]:
    """Which hold the word and the tag. Of several with tags, the one with the model's own."""
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 1
    columns = [[row[at] for row in rows if len(row) > at] for at in range(width)]
    word = int(width > 1 and all(re.fullmatch(r"[\d.-]+", cell) for cell in columns[0]))
    folded = {kind.casefold() for kind in kinds}
    tagged = {
        at: sum(tag_parts(cell)[1].casefold() in folded for cell in column)
        for at, column in enumerate(columns)
        if at > word and 2 * sum(_is_tag(cell, kinds) for cell in column) > len(column)
    }
    if not tagged and (width > word + 1 or all("," in row[0] for row in rows)):
        raise TrtforgeError(
            f"no column of {file} holds tags such as O and B-PER.",
            "Give a word and its tag on each line, parted by a tab or a space, with an empty line "
            "after each sentence. Or give a .jsonl file with `tokens` and `tags`.",
        )
    return word, max(tagged, key=tagged.__getitem__, default=None)
