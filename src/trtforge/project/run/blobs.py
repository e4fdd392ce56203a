"""A worker's store of files, each under its checksum, so that none is sent to it twice."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from trtforge.core.errors import TrtforgeError

CHUNK_BYTES = 16 * 2**20
UNUSED_S = 6 * 3600


class Blobs:
    """A folder of read-only files, each named by its checksum."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def lacking(self, checksums: Iterable[str]) -> list[str]:
        """Return the checksums that must be sent, and drop files that were not used for hours."""
        wanted = set(checksums)
        for file in (file for file in self.folder.iterdir() if file.is_file()):
            if file.name in wanted:
                os.utime(file)
            elif file.stat().st_mtime < time.time() - UNUSED_S:
                file.unlink()
        return sorted(md5 for md5 in wanted if not (self.folder / md5).exists())

    def write(self, md5: str, offset: int, chunk: bytes) -> None:
        """Receive a part of a file. A short part is its last."""
        partial = self.folder / f"{md5}.partial"
        with partial.open("ab" if offset else "wb") as file:
            file.write(chunk)
        if len(chunk) < CHUNK_BYTES:
            if md5_of(partial) != md5:
                raise TrtforgeError("a file changed while it was sent to a worker.", "Run again.")
            self._keep(partial, md5)

    def read(self, md5: str, offset: int) -> bytes:
        """Return a part of a file. A short part is its last."""
        with (self.folder / md5).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def lay_out(self, files: Mapping[str, str], folder: Path) -> None:
        """Give each file its path in a folder inside the store's own."""
        for name, md5 in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                (folder / name).hardlink_to(self.folder / md5)
            except OSError:  # This kind of disk has no links.
                shutil.copyfile(self.folder / md5, folder / name)

    def take(self, folder: Path) -> dict[str, str]:
        """Move a folder's files into the store, and list them."""
        found = [file for file in sorted(folder.rglob("*")) if file.is_file()]
        return {str(file.relative_to(folder)): self._keep(file, md5_of(file)) for file in found}

    def _keep(self, file: Path, md5: str) -> str:
        file.chmod(0o444)
        file.replace(self.folder / md5)
        return md5


def md5_of(file: Path) -> str:
    """Return a file's md5 checksum, in hex."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "md5").hexdigest()
