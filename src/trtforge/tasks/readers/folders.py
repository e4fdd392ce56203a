"""The files in a user's folder, and the ways in which tables and other folders refer to them."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from trtforge.core.config.data import MAX_SAMPLES
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.inputs import existing_file, files_under
from trtforge.tasks.readers.tables import Columns, Unused, read_rows

Say = Callable[[str], None]


def files_in(
    folder: Path, suffixes: Collection[str], what: str, note: Say, expected: Collection[str] = ()
) -> list[str]:
    """Paths from the folder. Other files are counted, unless their name or suffix is expected."""
    names, skipped = list[str](), Counter[str]()
    for file in files_under(folder) if folder.is_dir() else ():
        if file.suffix.lower() in suffixes:
            names.append(file.relative_to(folder).as_posix())
            check_count(len(names), folder)
        elif file.name.lower() not in expected:
            skipped[printable(file.suffix.lower() or file.name)] += 1
    if not names and skipped:
        raise TrtforgeError(
            f"{folder} must hold {what}, and its files are of other kinds: {listed(skipped)}.",
            f"Give files that end in {' '.join(sorted(suffixes))}, or check `source` and `task`.",
        )
    if not names:
        raise TrtforgeError(
            f"{folder} holds no {what}."
            if folder.is_dir()
            else f"{folder} is no folder of {what}.",
            f"They end in {' '.join(sorted(suffixes))}.",
        )
    if count := skipped.total():
        files = (
            f"1 file that is no {what[:-1]}" if count == 1 else f"{count} files that are not {what}"
        )
        note(f"Skipped {files}: {listed(skipped)}.")
    return names


def check_count(count: int, source: object) -> None:
    """Refuse more samples than trtforge takes."""
    if count > MAX_SAMPLES:
        raise TrtforgeError(f"{source} has more than {MAX_SAMPLES:,} samples.", "Give a subset.")


def printable(name: str) -> str:
    """A file's name need not be UTF-8, and a report must."""
    return os.fsencode(name).decode(errors="backslashreplace")


class Finder:
    """Finds a file by its path, its name or its stem, in any case and with either slash."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder, self._exact = folder, {_composed(name): name for name in names}
        self._loose: dict[str, list[str]] = defaultdict(list)
        for key, name in self._exact.items():
            for short in {key.casefold(), Path(key).name.casefold(), Path(key).stem.casefold()}:
                self._loose[short].append(name)

    def find(self, written: str, where: str) -> str | None:
        """None if there is no such file. Several are an error."""
        key = os.path.normpath(_composed(written).replace("\\", "/"))
        key = key if key in self._exact else key.split(f"{self._folder.name}/", 1)[-1]
        found = [self._exact[key]] if key in self._exact else self._loose.get(key.casefold(), [])
        if not found and Path(key).name in self._exact:  # Its path is that of another machine.
            found = [self._exact[Path(key).name]]
        if found[1:]:
            raise TrtforgeError(
                f'{where}: {self._folder} has {len(found)} files named "{written}".',
                "Give the path from that folder.",
            )
        return next(iter(found), None)


def labels_by_file(
    table: Path,
    columns: Columns,
    folder: Path,
    names: Sequence[str],
    unused: Unused,
    may_be_empty: bool = False,
    label_of: Callable[[Mapping[str, str], str], str | None] | None = None,
    join: Callable[[str, str], str] | None = None,
) -> dict[str, str]:
    """From a table whose first two `columns` are a file and its label.

    `label_of` reads the label from a row and its place, where it is not simply that column.
    `join` makes one label of two, where a file may have several rows.
    """
    finder, labels, field = Finder(folder, names), dict[str, str](), list(columns)[1]
    for line, row in read_rows(existing_file(table, "the labels"), columns, unused):
        where, file = f"{table}, line {line}", row["file"]
        written = label_of(row, where) if label_of else row.get(field)
        label = (written or "").strip()
        if written is None or not (label or may_be_empty):
            raise TrtforgeError(
                f'{where}: "{file}" has no {field}.',
                f"Give one, in a column named {' or '.join(columns[field][:4])}.",
            )
        if (name := finder.find(file, where)) is None:
            raise TrtforgeError(
                f'{where}: {folder} has no file named "{file}".',
                "Give the path from that folder, or remove the line.",
            )
        if labels.setdefault(name, label) != label:
            if not join:
                raise TrtforgeError(f'{where}: "{file}" has two labels.', "Keep one.")
            labels[name] = join(labels[name], label)
    if not labels:
        raise TrtforgeError(f"{table} has no rows.", "Fill it in, or set `labels: none`.")
    return labels


def companions(
    images: Sequence[str],
    files: Sequence[str],
    folder: Path,
    what: str,
    note: Say,
    exact: bool = False,
) -> dict[str, Path]:
    """Each image's file of the same stem. Unless `exact`, a file may add an ending, as `_mask`."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    stems = {_stem(image) for image in images}
    for file in files:
        stem = _stem(file)
        while stem not in stems and not exact and (cut := max(map(stem.rfind, "_-."))) > 0:
            stem = stem[:cut]
        by_stem[stem].append(file)
    found, taken, namesakes = dict[str, Path](), set[str](), Counter(map(_stem, images))
    for image in images:
        options = by_stem.get(_stem(image), [])
        if options[1:] or namesakes[_stem(image)] > 1:
            options = [
                f for f in options if Path(f).parent.name == Path(image).parent.name
            ] or options
        if options[1:] or not taken.isdisjoint(options):
            raise TrtforgeError(
                f"it is not clear which {what} is that of {printable(image)}: {listed(options)}.",
                f"Give each image a name of its own, and one {what} in {folder}.",
            )
        found |= {image: folder / options[0]} if options else {}
        taken.update(options)
    if not found:
        raise TrtforgeError(
            f"{folder} has no {what} that is named like an image, such as {printable(images[0])}.",
            "Give each the name of its image, but for the suffix.",
        )
    if spare := sorted({*files} - taken):
        note(f"{len(spare)} files of {folder} match no image: {listed(map(printable, spare), 4)}.")
    return found


def _stem(name: str) -> str:
    return _composed(printable(Path(name).stem)).casefold()


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
