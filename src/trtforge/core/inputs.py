"""First checks on the files that users name."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TextIO

from trtforge.core.errors import TrtforgeError, nearest

LFS_POINTER = b"version https://git-lfs"
JUNK = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}


def existing(path: str | Path, what: str) -> Path:
    """The path, or an error that suggests what was meant."""
    path = Path(path).expanduser()
    if path.exists():
        return path
    beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    if f"{path.name}.dvc" in beside:
        advice = "Run `dvc pull`."
    elif others := [name for name in beside if _may_be_meant(name, path)]:
        advice = nearest(path.name, others)
    else:
        advice = "Paths start from the project's folder, and use /."
    raise TrtforgeError(f"cannot find {what}: {path} does not exist.", advice)


def _may_be_meant(name: str, missing: Path) -> bool:
    """A name that is much like the missing one, or is of its kind."""
    same_kind = missing.suffix != "" and Path(name).suffix.lower() == missing.suffix.lower()
    return same_kind or bool(get_close_matches(missing.name.lower(), [name]))


def existing_file(path: str | Path, what: str) -> Path:
    """The same for a file, which must not be a mere Git LFS pointer."""
    path = existing(path, what)
    if not path.is_file():
        raise TrtforgeError(f"{what} must be a file, and {path} is a folder.")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise TrtforgeError(f"{path} is a Git LFS pointer, not {what}.", "Run `git lfs pull`.")
    return path


def is_yolo_dataset(data: str | Path) -> bool:
    """Whether a value of `data` names a YOLO data set's `data.yaml`."""
    return Path(data).suffix.lower() in (".yaml", ".yml") and not Path(data).is_dir()


def readable(item: Any, what: str) -> tuple[Any, str]:
    """A path or a file's bytes as something to open, and its name for messages."""
    if isinstance(item, bytes | bytearray | memoryview):
        return io.BytesIO(item), f"of {len(item):,} bytes"
    if not isinstance(item, str | os.PathLike):
        raise TrtforgeError(
            f"the model takes {what}, and was given {type(item).__name__}.",
            "Give a path, the bytes of a file, or an array.",
        )
    file = existing_file(os.fspath(item), what)
    return file, str(file)


def files_under(path: Path) -> Iterator[Path]:
    """A file, or a folder's files in a fixed order. Hidden ones and caches are left out."""
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        loops = entry.is_symlink() and path.resolve().is_relative_to(entry.resolve())
        if not (entry.name.startswith(".") or entry.name in JUNK or loops):
            yield from files_under(entry)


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
