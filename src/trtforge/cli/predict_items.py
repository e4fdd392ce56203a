"""The arguments of `trtforge predict`, as items with their names."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from trtforge.datasets import kinds
from trtforge.datasets.tables import Columns, read_rows
from trtforge.datasets.text import text_rows
from trtforge.errors import TrtforgeError, explained
from trtforge.inputs import existing, existing_file, files_under
from trtforge.items import image_files, sounds
from trtforge.items.item import Item
from trtforge.items.preprocessing import Preprocessing

PAIRS: dict[str, Columns] = {
    "question-answering": {"text": ("question", "query"), "text_pair": ("context", "passage")},
    "ranking": {
        "text": ("text", "query", "question", "sentence1"),
        "text_pair": ("text_pair", "passage", "document", "sentence2"),
    },
}


def read_items(arguments: Sequence[str], how: Preprocessing) -> list[Item]:
    """At least one."""
    if how.kind == "text":
        items = [item for argument in arguments for item in _texts(argument, how.task or "")]
    else:
        suffixes = image_files.SUFFIXES if how.kind == "image" else sounds.SUFFIXES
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
    if kinds.SUFFIXES.get(Path(argument).suffix.lower()) == "text":
        file = existing_file(argument, "the texts")
        for _, row in read_rows(file, PAIRS[task]) if task in PAIRS else text_rows(file):
            pair = row.get("text_pair")
            yield Item((row["text"], pair) if pair else row["text"], row["text"])
    elif task in PAIRS:
        way_out = """Write it as JSON, such as '["Who?", "It was Ada."]', or give a table."""
        with explained(f"{task} takes two texts, and was given {argument!r}.", way_out):
            value: Any = json.loads(argument)
        yield Item(value, argument)
    else:
        yield Item(argument, argument)
