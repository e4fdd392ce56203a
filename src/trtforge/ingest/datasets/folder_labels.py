"""The labels of a folder's files: from a table, or from the names of its subfolders."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trtforge.core.errors import TrtforgeError, listed
from trtforge.ingest.datasets.label_columns import LabelColumns
from trtforge.ingest.datasets.reader import Context
from trtforge.tasks.readers.folders import labels_by_file, printable
from trtforge.tasks.readers.numbers import entries_in
from trtforge.tasks.readers.tables import Columns, NoHeadingError, read_rows

TABLES = ("labels.csv", "metadata.csv", "metadata.tsv", "metadata.jsonl")
"""The tables that are found inside a folder, the likeliest first."""
FILE_HEADINGS = (
    "file", "filename", "file_name", "image", "audio", "path", "image_path", "audio_filepath",
    "image_id", "name", "id",
)  # fmt: skip
SPLIT = re.compile(
    r"(train(ing)?|test(ing)?|val|valid|validation|dev|eval|evaluation|calibration|holdout)"
    r"([_-]?(set|data|\d+))?",
    re.IGNORECASE,
)


def folder_labels(folder: Path, names: Sequence[str], context: Context) -> dict[str, str]:
    """The label of each file that has one, as it is written."""
    own = LabelColumns(context)
    columns = {"file": FILE_HEADINGS} | own.columns
    inside = {file.name.lower(): file for file in folder.iterdir()}
    table = Path(context.settings.labels).expanduser() if context.settings.labels else None
    if table and table.is_dir():
        raise TrtforgeError(
            f"`labels` is the folder {table}, and this model's labels must be a table.",
            "For a folder of targets, masks, depth maps or boxes, set `task` to image-to-image, "
            "segmentation, depth or detection.",
        )
    for name in (name for name in TABLES if name in inside):
        # A metadata file may well describe the items, and hold no labels.
        if not table and (name == TABLES[0] or _has_labels(inside[name], columns)):
            table = inside[name]
        elif not (table and table.resolve() == inside[name].resolve()):
            context.unused("files", [inside[name].name], folder)
    if not table:
        return _by_subfolder(folder, names, context)
    return labels_by_file(
        table,
        columns,
        folder,
        names,
        lambda what, parts: context.unused(what, parts, table),
        own.may_be_empty,
        own.label,
        _joined if own.may_be_empty else None,
    )


def _has_labels(table: Path, columns: Columns) -> bool:
    """Whether its first row names a file, and has a column for its label."""
    with suppress(NoHeadingError):
        return any(len(row) > 1 for _, row in islice(read_rows(table, columns), 1))
    return False


def _joined(first: str, second: str) -> str:
    """The classes of two rows that name one file."""
    parts = (entries_in(label) or [label] for label in (first, second) if label)
    return json.dumps([entry for part in parts for entry in part], ensure_ascii=False)


def _by_subfolder(folder: Path, names: Sequence[str], context: Context) -> dict[str, str]:
    paths = {name: printable(name).split("/")[:-1] for name in names}
    known = {name.casefold() for each in context.classes for name in each}
    levels = []
    for depth in range(max(map(len, paths.values()))):
        level = {name: path[depth] for name, path in paths.items() if len(path) > depth}
        found = sorted({*level.values()})
        if all(name.casefold() in known for name in found) and len(found) > 1:
            return level
        if len(found) > 1 and all(map(SPLIT.fullmatch, found)):
            context.note(f"The folders {listed(found)} are splits, not classes. All were used.")
        elif len(found) > 1:  # One subfolder is a wrapper, not a class.
            levels.append(level)
    outer, inner = [*levels, {}, {}][:2]
    below: dict[str, set[str]] = {label: set() for label in outer.values()}
    for name in inner.keys() & outer.keys():
        below[outer[name]].add(inner[name])
    if inner and len(shared := set.intersection(*below.values())) > 1:
        raise TrtforgeError(
            f"in {folder}, the classes could be the folders {listed(sorted(below))} or the "
            f"{listed(sorted(shared))} inside each of them.",
            "List the right ones under `classes`, give a `labels` file, or set `labels: none`.",
        )
    return outer
