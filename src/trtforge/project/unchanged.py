"""Proof that a stage read what its key describes, without which its result must not be stored.

The probe takes its checksums at the start of a run, and a stage may read the files much later.
"""

import os
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import files_under
from trtforge.core.tracing.accesses import stamp_of
from trtforge.project.checksums import Checksums
from trtforge.project.versions import versions

# Set on a fleet's worker. Its files are copies that never change, checked when they were sent.
HAS_COPIES = "TRTFORGE_HAS_COPIES"


class ChangedError(TrtforgeError):
    """An input changed during the run, so a result could be of either version."""


def changed(name: object) -> ChangedError:
    """Return the error for an input that changed during the run."""
    return ChangedError(
        f"{name} changed during the run, so this stage's result is not kept.",
        "Run again once nothing is writing to it.",
    )


class KeyFiles:
    """The user's files in a key. Making this checks that they are as the probe found them."""

    def __init__(self, key: dict[str, Any]) -> None:
        self._expected: dict[str, str] = {} if HAS_COPIES in os.environ else key.get("files", {})
        paths = list(map(Path, self._expected))
        self._files = {file: _stamps(file) for path in paths for file in files_under(path)}
        self._folders = {folder: _folder_state(folder) for folder in _folders_in(paths)}
        self._parents = {each: stamp_of(each, False) for path in paths for each in _parents(path)}
        holders = {file.parent for file in self._files}
        self._holders = {folder: stamp_of(folder) for folder in holders}
        self._check_content()

    def check(self, written: Collection[Path] = ()) -> None:
        """Raise ChangedError if any has changed since, even if it has been put back.

        `written` holds the real paths that the stage itself opened for writing. Only their content
        counts, since to open an HDF5 file so, for one, changes its time.
        """
        for file, before in self._files.items():
            if (now := _stamps(file)) == before or file.resolve() in written:
                continue
            # Nothing has taken a file's name for a while unless its folder has changed.
            kept_its_name = stamp_of(file.parent) == self._holders[file.parent]
            if not (kept_its_name and may_only_be_linked(file, before[1], now[1])):
                raise changed(file)
        written_in = {path.parent for path in written}
        for folder, (stamp, names) in self._folders.items():
            stamp_now, names_now = _folder_state(folder)
            # The same names under a new stamp mean that a file came and went. Other names may be
            # hidden ones, which do not count, and any that does shows in the checksum.
            if stamp_now != stamp and names_now == names and folder.resolve() not in written_in:
                raise changed(folder)
        for parent, parent_stamp in self._parents.items():
            if _was_replaced(parent_stamp, stamp_of(parent, False)):
                raise changed(parent)
        self._check_content()

    def _check_content(self) -> None:
        if self._expected:
            for name, checksum in Checksums("inputs").of(map(Path, self._expected)).items():
                if checksum != self._expected[name]:
                    raise changed(name)


def check_libraries(key: dict[str, Any], key_file: Path) -> None:
    """Raise ChangedError if another version of a library has been installed since the probe."""
    probed = key_file.stat().st_mtime_ns
    folders = [Path(entry) for entry in sys.path if entry and Path(entry) != Path.cwd()]
    # Reading every version is slow, and an installation changes the time of its folder.
    if any(folder.is_dir() and folder.stat().st_mtime_ns >= probed for folder in folders):
        now = versions(expected := key.get("versions", {}))
        for name in expected:
            if now.get(name) != expected[name]:
                raise changed(f"the library {name}")


def may_only_be_linked(file: Path, before: list[int] | None, now: list[int] | None) -> bool:
    """Return whether a read-only file has a new change time and is otherwise the same.

    That happens to a file in DVC's cache whenever DVC stores an output with the same content.
    """
    if before is None or now is None or before[:-1] != now[:-1]:
        return False
    return not file.stat().st_mode & 0o222


def _stamps(file: Path) -> list[list[int] | None]:
    """Of a file and, if it is a link, of what it points to."""
    return [stamp_of(file, False), stamp_of(file)]


def _folder_state(folder: Path) -> tuple[list[list[int] | None], set[str]]:
    with suppress(OSError):
        return _stamps(folder), {entry.name for entry in folder.iterdir()}
    return [], set()


def _folders_in(paths: Collection[Path]) -> set[Path]:
    roots = {path for path in paths if path.is_dir()}
    return roots | {
        root / parent
        for root in roots
        for file in files_under(root)
        for parent in file.relative_to(root).parents
    }


def _parents(path: Path) -> Iterator[Path]:
    """The folders and links on the way to a path, but for those that hold the project as well."""
    for parent in (*path.parents, *path.resolve().parents):
        if not Path.cwd().is_relative_to(parent.absolute()):
            yield parent


def _was_replaced(before: list[int] | None, now: list[int] | None) -> bool:
    """For a folder, whose other files may come and go, or for a link."""
    if before is None or now is None or not stat.S_ISDIR(before[0]):
        return before != now
    (_, inode, _, modified, status_changed) = now
    # A new file sets both of a folder's times, and moving the folder sets only the second.
    return inode != before[1] or status_changed not in (before[4], modified)
