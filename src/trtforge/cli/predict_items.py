"""The arguments of `trtforge predict`, as items with their names."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from trtforge.cli.predict_arrays import read_samples
from trtforge.core.batching import Input
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.inputs import existing, existing_file, files_under
from trtforge.core.logs import log
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.datasets import kinds
from trtforge.ingest.datasets.text import text_rows
from trtforge.tasks import task_class
from trtforge.tasks.item import Item
from trtforge.tasks.modalities import audio, image_files
from trtforge.tasks.readers.tables import read_rows
from trtforge.tasks.task import Task


def read_items(
    arguments: Sequence[str], preprocessing: Preprocessing, ports: Mapping[str, Input] = {}
) -> list[Item]:
    """Return the items that the arguments name. It is an error if they name none.

    `ports` are the inputs of a model that takes arrays.
    """
    if preprocessing.kind == "arrays":
        items = [item for each in arguments for item in read_samples(each, preprocessing, ports)]
    elif preprocessing.paired:
        items = [item for each in arguments for item in _for_towers(each, preprocessing)]
    elif preprocessing.kind == "text":
        items = [
            item
            for argument in arguments
            for item in _texts(argument, task_class(preprocessing.task))
        ]
    else:
        suffixes = image_files.SUFFIXES if preprocessing.kind == "image" else audio.SUFFIXES
        items = list(_files(arguments, f"the {preprocessing.kind}", suffixes))
    if not items:
        what = "sample" if preprocessing.kind == "arrays" else preprocessing.kind
        raise TrtforgeError(f"there is no {what} in {', '.join(arguments)}.")
    return items


def _files(arguments: Sequence[str], what: str, suffixes: Collection[str]) -> Iterator[Item]:
    for path in (existing(argument, what) for argument in arguments):
        found = list(files_under(path))
        videos = [f.name for f in found if f.suffix.lower() in image_files.VIDEO_SUFFIXES]
        if videos and path.is_dir() and suffixes is image_files.SUFFIXES:
            log.warning(f"The videos in {path} are left out: {listed(videos)}. Name each of them.")
        yield from (Item(f, str(f)) for f in found if f == path or f.suffix.lower() in suffixes)


def _for_towers(argument: str, preprocessing: Preprocessing) -> Iterator[Item]:
    """An argument holds images if it is a folder or is named like an image, and otherwise texts."""
    is_folder = os.path.isdir(argument)  # noqa: PTH112 - a text may be too long for a name
    if is_folder or Path(argument).suffix.lower() in image_files.SUFFIXES:
        tower, items = "image", _files([argument], "the image", image_files.SUFFIXES)
    else:
        tower, items = "text", _texts(argument, task_class(preprocessing.task))
    return (Item({tower: item.value}, item.name) for item in items)


def _texts(argument: str, task: type[Task]) -> Iterator[Item]:
    """An argument is a file of texts if it is named like one, and otherwise a text."""
    suffix = Path(argument).suffix.lower()
    if kinds.SUFFIXES.get(suffix) == "text":
        yield from _rows(existing_file(argument, "the texts"), task)
    elif suffix and os.path.isfile(argument):  # noqa: PTH113 - a text may be too long for a name
        raise TrtforgeError(
            f"{argument} is a file, and texts are not read from one of its kind.",
            "Give a .txt, .csv, .tsv or .jsonl file.",
        )
    else:
        yield Item(task.typed_item(argument), argument)


def _rows(file: Path, task: type[Task]) -> Iterator[Item]:
    """The texts that validation would read from this file."""

    def unused(what: str, names: Iterable[str]) -> None:
        if what == "lines" and (lines := list(names)):
            log.warning(f"These lines of {file} were not used: {listed(lines)}.")

    columns = task.item_columns
    if columns and (file.suffix.lower() != ".txt" or "text_pair" in columns):
        rows = read_rows(file, columns, unused)
    else:
        rows = text_rows(file, unused)
    for _, row in rows:
        pair = row.get("text_pair")
        yield Item((row["text"], pair) if pair else row["text"], row["text"])
