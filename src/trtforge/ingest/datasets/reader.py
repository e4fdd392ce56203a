"""What every kind of data has in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.compiler.graph.walk import Declared
from trtforge.core.batching import Input
from trtforge.core.config.data import Range
from trtforge.core.errors import listed
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Infer, Sample, Spool
from trtforge.core.tensors import Arrays
from trtforge.ingest.datasets.settings import DatasetSettings
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.runtime.drivers import towers
from trtforge.tasks import task_class
from trtforge.tasks.readers.folders import check_count

Axis = tuple[str, int]
Sizes = Mapping[Axis, int]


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
    ranges: dict[Axis, Range] = field(default_factory=dict)
    """The sizes of the open axes, where `shapes`, the source or the task gives any."""
    notes: dict[str, None] = field(default_factory=dict)
    """What was cut, dropped or guessed at, in order and once each."""
    tallies: dict[str, set[object]] = field(default_factory=dict)
    columns: dict[str, list[str]] = field(default_factory=dict)
    """Where the data is a table: the columns that fill each input."""
    guessed_normalisation: bool = False
    """Whether neither the user nor the source said how images or audio are to be scaled."""
    written_labels: list[str] = field(default_factory=list)
    """The distinct labels of the data, for a task that parses them itself."""

    @property
    def task(self) -> str | None:
        """The user's, or else the source's."""
        return self.settings.task or self.info.task

    @property
    def has_class_labels(self) -> bool:
        """Whether the task is known, and a sample's label must be one class."""
        return task_class(self.task).has_class_labels

    @property
    def parses_labels(self) -> bool:
        """Whether the task makes sense of the labels, so that readers pass them on as text."""
        return task_class(self.task).parses_labels

    @property
    def has_two_towers(self) -> bool:
        """Whether the model embeds both images and texts."""
        return self.info.driver.name == towers.NAME

    def run(self, sample: Arrays, batch_axes: Mapping[str, int | None] | None = None) -> Arrays:
        """The source's outputs for one sample. With no `batch_axes`, each first axis is one."""
        noise = {n: port.drawn(np.random.default_rng(0), 1) for n, port in self.noise.items()}
        feed = sample | noise
        axes = {**dict.fromkeys(feed, 0), **(batch_axes or {})}
        sizes = (p.dims[a] for n, p in self.inputs.items() if p.dims and (a := axes[n]) is not None)
        batch = next((size for size in sizes if isinstance(size, int)), 1)
        outputs = self.open_session()(
            {n: a if axes[n] is None else a.repeat(batch, axes[n]) for n, a in feed.items()}
        )
        return {
            n: a[:1] if batch > 1 and a.shape[:1] == (batch,) else a for n, a in outputs.items()
        }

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
    """The samples of one data source, which can be read in any order."""

    count: int
    read: Callable[[int, Sizes], Sample]
    """One sample, with the given axes at the given sizes."""
    batch_axes: dict[str, int | None]
    preprocessing: Preprocessing | None = None
    classes: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    raw: Callable[[int], Any] | None = None
    """The item that has a sample's number, as a caller would give it."""
    read_own: Callable[[int], Sample] | None = None
    """One sample at a size of its own, if samples can have one."""
    has_own_sizes: bool = False
    """Whether samples are judged at those sizes, even with no `buckets`."""
    meanings: Mapping[str, Any] | None = None
    """What each written label stands for, once a task that parses labels has said so."""
    uses_threads: bool = False
    """Whether several samples may be read at once, as they are best where decoding is slow."""

    def samples(self, index: int, sizes: Sizes, at: str | None) -> list[Sample]:
        """The samples that no split may part. `at` is where `sizes` lie in their ranges."""
        sample = self.read_own(index) if self.read_own and not at else self.read(index, sizes)
        label = self.meanings[sample.label] if self.meanings else sample.label
        return [replace(sample, number=index, label=label)]

    def items(self, index: int) -> int:
        """How many of the user's items those are."""
        return 1


def spooled(things: Iterable[Any], source: object) -> Spool:
    """A stream of samples on disk, unless it is too long."""

    def counted() -> Iterator[Any]:
        for count, thing in enumerate(things, 1):
            check_count(count, source)
            yield thing

    return Spool(counted())
