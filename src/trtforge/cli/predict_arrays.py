"""The arguments of `trtforge predict` for a model that takes arrays or rows of numbers."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from trtforge.core.batching import Input
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.inputs import existing_file
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.ingest.datasets.arrays import ID_KEYS, LABEL_KEYS
from trtforge.tasks.item import Item
from trtforge.tasks.readers import tables
from trtforge.tasks.readers.list_cells import parse_cell
from trtforge.tasks.readers.number_tables import read_numbers


def read_samples(
    argument: str, preprocessing: Preprocessing, ports: Mapping[str, Input]
) -> Iterator[Item]:
    """An argument is one sample as JSON, or a file of samples."""
    suffix = Path(argument).suffix.lower()
    if (value := parse_cell(argument, "the item")) is not None:
        yield Item(value, argument)
    elif suffix in (".npy", ".npz"):
        yield from _stored(existing_file(argument, "the arrays"), ports)
    elif suffix in tables.SUFFIXES and preprocessing.columns:
        features = [name for own in preprocessing.columns.values() for name in own]
        file, missing = (
            existing_file(argument, "the table"),
            any(p.takes_missing for p in ports.values()),
        )
        table = read_numbers(file, features, {}, lambda *_: None, missing)
        for (line, _), values in zip(table.rows, table.values, strict=True):
            yield Item(dict(zip(features, values, strict=True)), f"line {line} of {argument}")
    else:
        files = "a table, or an" if preprocessing.columns else "an"
        raise TrtforgeError(
            f"this model takes numbers, and was given {argument!r}.",
            f"Give {files} .npy or .npz file, or one sample as JSON, such as '[0.5, 2]'.",
        )


def _stored(file: Path, ports: Mapping[str, Input]) -> Iterator[Item]:
    with explained(f"cannot read {file}.", "Save it again with numpy.savez, with numbers only."):
        loaded = np.load(file, allow_pickle=False)
        arrays: Arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    spare = [key for key in arrays if key not in (*LABEL_KEYS, *ID_KEYS)]
    if len(ports) == len(spare) == 1 and not ports.keys() <= arrays.keys():
        arrays = dict.fromkeys(ports, arrays[spare[0]])
    if lacking := [name for name in ports if name not in arrays]:
        raise TrtforgeError(
            f"{file} has no array for the input {listed(lacking)}.",
            "Name its arrays after the model's inputs.",
        )
    rows = {name: _rows(arrays[name], port) for name, port in ports.items()}
    counts = {len(rows[name]) for name, port in ports.items() if port.batch_axis is not None}
    if len(counts) > 1:
        raise TrtforgeError(
            f"the arrays in {file} do not hold one number of samples.", "Give each the same number."
        )
    for index in range(max(counts, default=1)):
        sample = {name: own[min(index, len(own) - 1)] for name, own in rows.items()}
        yield Item(sample, f"row {index} of {file}")


def _rows(array: Array, port: Input) -> Array:
    """With the samples along the first axis. Floats are rounded, as the dataset stage does."""
    if is_float(array.dtype) and is_float(port.dtype):
        array = array.astype(port.dtype)
    if port.batch_axis is None or array.ndim != len(port.shape):
        return array[None]
    return np.moveaxis(array, port.batch_axis, 0)
