"""DVC's cache and run cache, read and written directly because DVC's own code is slow to start."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from trtforge.core.stored import write_atomically
from trtforge.project.checksums import Checksums
from trtforge.project.dvc_adapter.repository import FOLDER, LOCK

# As DVC writes an artifact's entry, with a long path on a line of its own. Parsing every entry of
# the run cache as YAML would take seconds in an old project.
ARTIFACT = re.compile(rb"path:\s+(models/[\w/-]+)\s+hash: md5\s+md5: ([0-9a-f]{32}\.dir)")


def dvc_checksum(checksums: Checksums, path: Path) -> str:
    """Return the name that DVC gives a file or folder, or "" if it is missing.

    `checksums` must use md5.
    """
    if not path.is_dir():
        return checksums.file(path)
    return f"{hashlib.md5(_listing(checksums.listing(path))).hexdigest()}.dir"


def _listing(files: Mapping[str, str]) -> bytes:
    return json.dumps([{"md5": md5, "relpath": name} for name, md5 in files.items()]).encode()


class DvcCache:
    """The cache of the DVC project in this folder. It stores a folder as a listing of its files."""

    @cached_property
    def folder(self) -> Path:
        """The cache's own folder, which DVC's configuration may move."""
        from dvc.config import Config

        return Path(Config(str(FOLDER))["cache"].get("dir") or FOLDER / "cache")

    @cached_property
    def artifacts(self) -> list[tuple[str, str]]:
        """The path and checksum of each folder that dvc.lock names, and then the run cache."""
        records = [LOCK, *sorted(self.folder.glob("runs/*/*/*"))] if FOLDER.is_dir() else []
        found = (each for f in records if f.is_file() for each in ARTIFACT.findall(f.read_bytes()))
        return [(path.decode(), listing.decode()) for path, listing in dict.fromkeys(found)]

    def has_run(self, folder: Path) -> bool:
        """Return whether an earlier run has stored any version of an artifact's folder."""
        return any(path == str(folder) for path, _ in self.artifacts)

    def file(self, md5: str) -> Path:
        """Return the place of a file, or of a folder's listing."""
        return self.folder / "files/md5" / md5[:2] / md5[2:]

    def contents(self, listing: str) -> dict[str, str]:
        """Return the checksum of each file in a stored folder, by its path there."""
        return {e["relpath"]: e["md5"] for e in json.loads(self.file(listing).read_bytes())}

    def has(self, md5: str) -> bool:
        """Return whether the cache holds a file, or a folder with all its files."""
        if not self.file(md5).exists():
            return False
        return not md5.endswith(".dir") or all(map(self.has, self.contents(md5).values()))

    def versions(self, folders: Collection[Path], name: str) -> Iterator[bytes]:
        """Yield the file `name` from every version of these folders that DVC could restore."""
        for path, listing in self.artifacts:
            if Path(path) in folders:
                with suppress(OSError, ValueError, KeyError):  # It is missing or damaged.
                    yield self.file(self.contents(listing)[name]).read_bytes()

    def store(self, content: bytes, inside_as: str | None = None) -> str:
        """Store a file, or a folder that holds it as `inside_as`, and return its checksum."""
        if inside_as:
            content = _listing({inside_as: self.store(content)})
        md5 = hashlib.md5(content).hexdigest() + (".dir" if inside_as else "")
        if not self.file(md5).exists():
            write_atomically(self.file(md5), content)
        return md5
