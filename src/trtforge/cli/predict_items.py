"""The arguments of `trtforge predict`, as items with their names."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.inputs import existing, existing_file, files_under
from trtforge.core.logs import log
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.datasets import kinds
from trtforge.ingest.datasets.text import text_rows
from trtforge.tasks import generation, question_answering, ranking
from trtforge.tasks.item import Item
from trtforge.tasks.modalities import audio, image_files
from trtforge.tasks.readers.list_cells import parse_cell
from trtforge.tasks.readers.tables import Columns, read_rows

PAIRS = ("question-answering", "ranking")
COLUMNS: dict[str, Columns] = {
    "question-answering": {
        "text": question_answering.COLUMNS["question"],
        "text_pair": question_answering.COLUMNS["context"],
    },
    "ranking": {field: ranking.COLUMNS[field] for field in ("text", "text_pair")},
    "generation": {"text": generation.COLUMNS["text"]},
}
"""The columns that hold an item, for the tasks that do not read a classifier's table."""


def read_items(arguments: Sequence[str], how: Preprocessing) -> list[Item]:
    """At least one."""
    if how.kind == "text":
        items = [item for argument in arguments for item in _texts(argument, how.task or "")]
    else:
        suffixes = image_files.SUFFIXES if how.kind == "image" else audio.SUFFIXES
        items = list(_files(arguments, f"the {how.kind}", suffixes))
    if not items:
        raise TrtforgeError(f"there is no {how.kind} in {', '.join(arguments)}.")
    return items


def _files(arguments: Sequence[str], what: str, suffixes: Collection[str]) -> Iterator[Item]:
    for path in (existing(argument, what) for argument in arguments):
        files = (f for f in files_under(path) if f == path or f.suffix.lower() in suffixes)
        yield from (Item(file, str(file)) for file in files)


def _texts(argument: str, task: str) -> Iterator[Item]:
    """An argument is a file of texts if it is named like one, and otherwise a text."""
    suffix = Path(argument).suffix.lower()
    if kinds.SUFFIXES.get(suffix) == "text":
        yield from _rows(existing_file(argument, "the texts"), task)
    elif suffix and os.path.isfile(argument):  # noqa: PTH113 - a text may be too long for a name
        raise TrtforgeError(
            f"{argument} is a file, and texts are not read from one of its kind.",
            "Give a .txt, .csv, .tsv or .jsonl file.",
        )
    elif task in PAIRS:
        way_out = """Write it as JSON, such as '["Who?", "It was Ada."]', or give a table."""
        if (value := parse_cell(argument, "the item")) is None:
            raise TrtforgeError(f"{task} takes two texts, and was given {argument!r}.", way_out)
        yield Item(value, argument)
    else:
        yield Item(_text_or_texts(argument, task), argument)


def _text_or_texts(argument: str, task: str) -> Any:
    """A list of two texts is a pair, and a tagger's list is its words. A prompt is never a list."""
    value = None if task == "generation" else parse_cell(argument, "the item")
    if not (value and isinstance(value, list) and all(isinstance(each, str) for each in value)):
        return argument
    return value if len(value) == 2 or task == "token-classification" else argument


def _rows(file: Path, task: str) -> Iterator[Item]:
    """The texts that validation would read from this file."""

    def unused(what: str, names: Iterable[str]) -> None:
        if what == "lines" and (lines := list(names)):
            log.warning(f"These lines of {file} were not used: {listed(lines)}.")

    is_plain = file.suffix.lower() == ".txt" and task not in PAIRS
    if task in COLUMNS and not is_plain:
        rows = read_rows(file, COLUMNS[task], unused)
    else:
        rows = text_rows(file, unused)
    for _, row in rows:
        pair = row.get("text_pair")
        yield Item((row["text"], pair) if pair else row["text"], row["text"])
