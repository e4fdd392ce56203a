"""What every kind of data has in common."""

import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtforge.batching import Input
from trtforge.config.data import MAX_SAMPLES, Task
from trtforge.datasets.preprocessing import Preprocessing, Sizes
from trtforge.datasets.settings import DatasetSettings
from trtforge.errors import TrtforgeError, listed
from trtforge.graph.walk import Declared
from trtforge.samples import Infer, Sample
from trtforge.sources.exported import ExportInfo


@dataclass
class Context:
    """The model that the data is for."""

    inputs: Mapping[str, Declared]
    info: ExportInfo
    export: Path
    settings: DatasetSettings
    classes: list[list[str]]
    open_session: Callable[[], Infer]
    scratch: Path
    noise: Mapping[str, Input] = field(default_factory=dict)
    """The further inputs, which no data holds."""
    notes: dict[str, None] = field(default_factory=dict)
    """What was cut, dropped or guessed at, in order and once each."""
    tallies: dict[str, set[object]] = field(default_factory=dict)

    @property
    def task(self) -> Task | None:
        """The user's, or else the source's."""
        return self.settings.task or self.info.task

    def note(self, text: str) -> None:
        """Put a sentence in the report."""
        self.notes[text] = None

    def tally(self, text: str, sample: object) -> None:
        """Count a sample towards a sentence, whose `{}` becomes the number of samples."""
        self.tallies.setdefault(text, set()).add(sample)

    def unused(self, what: str, names: Iterable[str], source: object) -> None:
        """Say which parts of a file nothing reads."""
        if names := list(names):
            self.note(f"These {what} of {source} were not used: {listed(names)}.")


@dataclass
class Reader:
    count: int
    read: Callable[[int, Sizes], Sample]
    """One sample, with the given axes at the given sizes."""
    batch_axes: dict[str, int | None]
    preprocessing: Preprocessing | None = None
    classes: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_count(count: int, source: object) -> None:
    """Refuse more samples than trtforge takes."""
    if count > MAX_SAMPLES:
        raise TrtforgeError(f"{source} has more than {MAX_SAMPLES:,} samples.", "Give a subset.")


class Spool:
    """Items from a stream, kept on disk so that they can be read in any order."""

    def __init__(self, items: Iterable[Any], source: object) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the spool
        self._offsets = array("q")
        for item in items:
            self._offsets.append(self._file.tell())
            check_count(len(self._offsets), source)
            pickle.dump(item, self._file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)
