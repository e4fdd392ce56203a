"""Sets of samples on disk, written and read one sample at a time."""

import json
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import cycle, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.batching import Input, Output, chunks, join, split
from trtforge.core.stored import digest, sha256
from trtforge.core.tensors import Arrays, portable

Infer = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Sample:
    """The arrays of one sample, with its name and its label."""

    arrays: Arrays
    name: str = ""
    """What a user's metric knows it by."""
    label: Any = None
    """A class number or, where the labels are no classes, the label as it was written."""
    number: int = 0
    """Its place in the user's data, from 0."""
    place: str = ""
    """Where the user finds it, if its name does not say."""
    id: Any = None
    """Its id in the user's data, or else its file, line or row."""
    written: Any = None
    """Where the label is a class number, the label as it was written."""
    group: str = ""
    about: Any = None
    """For a window of an item: what decoding must know. An item's windows share its `number`,
    and the first has its label."""

    def __str__(self) -> str:
        return self.place or self.name or f"sample {self.number}"

    def holding(self, arrays: Arrays) -> "Sample":
        """The same sample with other arrays, such as its outputs."""
        return replace(self, arrays=arrays)


@dataclass(frozen=True)
class SampleSet:
    """`samples.jsonl` has a line per sample, and `arrays.bin` their arrays as `.npy` in a row."""

    folder: Path
    most: int | None = None
    """Where only the first so many count."""

    def write(self, samples: Iterable[Sample]) -> "SampleSet":
        """Replace the set's contents."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._index.open("w") as index, self._arrays.open("wb") as arrays:
            for sample in samples:
                line = vars(sample) | {"arrays": list(sample.arrays)}
                index.write(json.dumps(line) + "\n")
                for each in sample.arrays.values():
                    np.save(arrays, np.asarray(portable(each), order="C"), allow_pickle=False)
        return self

    def __iter__(self) -> Iterator[Sample]:
        with self._index.open() as index, self._arrays.open("rb") as arrays:
            for line in map(json.loads, islice(index, self.most)):
                loaded = {name: np.load(arrays) for name in line["arrays"]}
                yield Sample(**line | {"arrays": loaded})

    def __len__(self) -> int:
        with self._index.open() as index:
            return sum(1 for _ in islice(index, self.most))

    def checksum(self) -> str:
        """Of the arrays and labels. A file that is only renamed holds the same samples."""
        with self._index.open() as index:
            return digest([sha256(self._arrays), [json.loads(line)["label"] for line in index]])

    def first(self, count: int) -> list[Arrays]:
        """The arrays of the first few samples."""
        return [sample.arrays for sample in islice(self, count)]

    def batch(self, size: int) -> list[Sample]:
        """The first samples, which repeat if there are too few."""
        return list(islice(cycle(islice(self, size)), size))

    @property
    def _index(self) -> Path:
        return self.folder / "samples.jsonl"

    @property
    def _arrays(self) -> Path:
        return self.folder / "arrays.bin"


class Spool:
    """Things from a stream, kept on disk so that they can be read in any order."""

    def __init__(self, things: Iterable[Any]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the spool
        self._offsets = array("q")
        for thing in things:
            self._offsets.append(self._file.tell())
            pickle.dump(thing, self._file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


def by_item(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """The windows of each item. Most items have one."""
    return (list(windows) for _, windows in groupby(samples, lambda sample: sample.number))


def batches(samples: Iterable[Sample], size: int) -> Iterator[list[Sample]]:
    """Lists of up to `size` samples that follow each other and have one shape."""
    for _, alike in groupby(samples, lambda s: [each.shape for each in s.arrays.values()]):
        yield from chunks(alike, size)


def infer_each(
    infer: Infer,
    samples: Iterable[Sample],
    inputs: Mapping[str, Input],
    outputs: Mapping[str, Output],
    batch: int,
    pads: bool = True,
) -> Iterator[Sample]:
    """Each sample's outputs, computed in batches. With `pads`, a short batch is filled up."""
    for chunk in batches(samples, batch):
        size = batch if pads else len(chunk)
        rows = split(outputs, infer(join(inputs, [s.arrays for s in chunk], size)), size)
        for sample, row in zip(chunk, rows, strict=False):
            yield sample.holding(row)
