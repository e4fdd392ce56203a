"""Checksums of files and folders, quick when nothing has changed."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from trtforge.core import cache
from trtforge.core.inputs import files_under

# A file changed this recently could change again with no new time stamp.
SETTLED_NS = 2 * 10**9


class Checksums:
    """A cache of checksums, which knows each file by its inode, size and change time."""

    def __init__(self, purpose: str, algorithm: str = "sha256") -> None:
        self._algorithm, self._slot = algorithm, [str(Path.cwd()), purpose]
        self._known: dict[str, str] = json.loads(cache.read("checksums", self._slot) or "{}")
        self._used: dict[str, str] = {}

    def of(self, paths: Iterable[Path]) -> dict[str, str]:
        """Return one checksum for each file or folder."""
        return {str(path): self._tree(path) for path in paths}

    def listing(self, folder: Path) -> dict[str, str]:
        """Return the checksum of every file in a folder, by its path from there."""
        found = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        return {name: self.file(found[name]) for name in sorted(found)}

    def save(self) -> None:
        """Remember what was used, for the next run."""
        if self._used != self._known:
            cache.write("checksums", self._slot, json.dumps(self._used).encode())

    def _tree(self, root: Path) -> str:
        total = hashlib.sha256()
        for file in files_under(root):
            total.update(json.dumps([str(file.relative_to(root)), self.file(file)]).encode())
        return total.hexdigest()

    def file(self, file: Path) -> str:
        """Return a file's checksum, or "" if there is no such file."""
        if not file.is_file():  # A broken link, which the stage that reads it reports.
            return ""
        status = file.stat()
        stamp = _stamp(status)
        if not (checksum := self._known.get(stamp) or self._used.get(stamp)):
            with file.open("rb") as stream:
                status = os.fstat(stream.fileno())  # Another file may have taken the name since.
                stamp = _stamp(status)
                checksum = hashlib.file_digest(stream, self._algorithm).hexdigest()
        if time.time_ns() - status.st_ctime_ns > SETTLED_NS:
            self._used[stamp] = checksum
        return checksum


def _stamp(status: os.stat_result) -> str:
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return str((status.st_dev, status.st_ino, status.st_size, *times))
