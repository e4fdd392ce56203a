"""The record of what the user's functions read in a stage, beyond the files in its key.

Only running a function shows that. So the stage leaves this record in its output, and each later
probe looks whether it still holds.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from trtforge.core.inputs import JUNK
from trtforge.core.stored import digest
from trtforge.project import layout
from trtforge.project.checksums import Checksums
from trtforge.project.declared import PIPELINE
from trtforge.project.dvc_adapter import repository
from trtforge.project.stage import Place
from trtforge.project.versions import versions

RECORD = "reads.json"
MISSING, FOLDER = "missing", "folder"


@dataclass
class Reads:
    """The files, folders and libraries that the user's functions read in one stage.

    Paths start from the project's folder, except for those far from it.
    """

    paths: dict[str, str] = field(default_factory=dict)
    """What was at each path that was read or asked about: see `state_of`."""
    listings: dict[str, str] = field(default_factory=dict)
    """The checksum of the names in each folder that was listed."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions of the libraries that the user's modules import."""
    is_complete: bool = True
    """False if the function could not be traced, so that it may have read anything."""
    generation: str = ""
    """The generation of the key under which the stage ran: see `trtforge.project.generations`."""

    @classmethod
    def parse(cls, content: bytes) -> Self | None:
        """Read a record. Return None if it is damaged, so that its stage runs again."""
        with suppress(ValueError, TypeError):
            return cls(**json.loads(content))
        return None

    def to_bytes(self) -> bytes:
        """Return the record as its file holds it."""
        return (json.dumps(asdict(self), indent=1, sort_keys=True) + "\n").encode()

    def now(self, checksums: Checksums) -> "Reads":
        """Return a record of the same paths, folders and libraries as they are today."""
        return Reads(
            {name: state_of(Path(name), checksums) for name in self.paths},
            {name: digest(names_in(Path(name))) for name in self.listings},
            versions(self.libraries),
            self.is_complete,
            self.generation,
        )

    def add(self, other: "Reads") -> None:
        """Take in another record's entries. Where both have one, this record's stays."""
        self.paths = other.paths | self.paths
        self.listings = other.listings | self.listings
        self.libraries = other.libraries | self.libraries
        self.is_complete = self.is_complete and other.is_complete


def state_of(path: Path, checksums: Checksums) -> str:
    """Return a file's checksum, or a word for whatever else is at a path."""
    try:
        if path.is_dir():
            return f"link to {path.readlink()}" if path.is_symlink() else FOLDER
        return checksums.file(path) or MISSING
    except OSError as error:
        return f"unreadable: {error.strerror}"


def names_in(folder: Path) -> list[str] | None:
    """Return the sorted names that count in a folder, or None if it cannot be listed."""
    with suppress(OSError):
        return sorted(names_that_count(folder, (entry.name for entry in folder.iterdir())))
    return None


def names_that_count(folder: Path, names: Iterable[str]) -> Iterator[str]:
    """Yield the names that are neither hidden nor written by a run itself."""
    for name in names:
        if not (name.startswith(".") or name in JUNK or is_generated(folder / name)):
            yield name


def is_generated(path: Path) -> bool:
    """Return whether trtforge, DVC or git writes at a path. Users may have files in models/ too."""
    return path in (layout.MODELS, layout.REPORTS) or f"{path}/".startswith(_generated())


@functools.cache
def _generated() -> tuple[str, ...]:
    paths = [path for stage in PIPELINE.values() for path in stage.outs(Place()) if stage.files]
    paths += [stage.folder for stage in PIPELINE.values() if not stage.files]
    paths += [layout.KEYS, layout.RESULTS, layout.SCRATCH, layout.STALE, layout.HISTORY]
    paths += [layout.MODULE_PROJECTS]
    paths += [layout.KEPT, layout.MODELS / "done.json", layout.MODELS / ".owner"]
    return tuple(f"{path}/" for path in (*paths, repository.LOCK, repository.FOLDER, ".git"))
