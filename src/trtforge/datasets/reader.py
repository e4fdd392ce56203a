"""What every kind of data has in common."""

import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtforge.config.data import MAX_SAMPLES
from trtforge.datasets.preprocessing import Preprocessing, Sizes
from trtforge.datasets.settings import DatasetSettings
from trtforge.errors import TrtforgeError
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
