"""Data that comes as a stream of feeds: Polygraphy's input JSON, or a `module:function` loader."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.samples import Sample
from trtforge.core.tensors import Arrays
from trtforge.core.tracing.watch import watching
from trtforge.core.usercode import load_function
from trtforge.ingest.datasets.arrays import match_names, resized
from trtforge.ingest.datasets.axes import likely_batch_axis
from trtforge.ingest.datasets.labels import as_written, read_labels
from trtforge.ingest.datasets.reader import Context, Reader, Sizes, spooled


def read_polygraphy_json(file: Path, context: Context, labelled: bool, most: int | None) -> Reader:
    """The first `most` samples of a file from Polygraphy's --save-inputs."""
    import ijson
    from polygraphy.json import from_json

    def feeds() -> Iterator[Any]:
        way_out = (
            "A .json file must come from Polygraphy's --save-inputs. Text goes in a .jsonl file."
        )
        with explained(f"cannot read {file}.", way_out), file.open("rb") as stream:
            for item in ijson.items(stream, "item", use_float=True):
                yield dict(from_json(json.dumps(item)))

    return _read_feeds(feeds(), file, context, labelled, most)


def read_loader(reference: str, context: Context, labelled: bool, most: int | None) -> Reader:
    """The first `most` samples that the user's function yields."""
    loader = load_function(reference)

    def feeds() -> Iterator[Any]:
        way_out = "It takes no arguments, and yields samples or batches."
        with explained(f"{reference} failed.", way_out), watching():
            yield from loader()

    return _read_feeds(feeds(), reference, context, labelled, most)


def _read_feeds(
    feeds: Iterable[Any], source: object, context: Context, labelled: bool, most: int | None
) -> Reader:
    axes = {name: likely_batch_axis(name, context) for name in context.inputs}
    labels: list[str] = []

    def samples() -> Iterator[tuple[Arrays, Any]]:
        for item in feeds:
            way_out = "Yield an array or a dict of arrays by input name, alone or with its labels."
            with explained(f"cannot use what {source} gave.", way_out):
                for arrays, label in _split(item, axes, source, context):
                    if label is not None and not labelled:
                        context.note(f"The labels from {source} were not used.")
                    if isinstance(label, list) and context.parses_labels:
                        label = json.dumps(label, ensure_ascii=False)
                    labels.extend([label] if labelled and isinstance(label, str) else [])
                    yield arrays, label if labelled else None

    spool = spooled(islice(samples(), most), source)
    if len(spool) == most:
        context.note(f"Only the first {most:,} samples of {source} were read, which were enough.")
    labelling = read_labels(labels, context)

    def read(index: int, sizes: Sizes) -> Sample:
        arrays, label = spool[index]
        if isinstance(label, list) and context.has_class_labels:
            raise TrtforgeError(f"{source} gave several labels for one sample.", "Give one class.")
        if isinstance(label, list) and not context.settings.has_metric:
            context.note(f"The labels from {source} were not used.")
            label = None
        known = labelling.values.get(label) if isinstance(label, str) else label
        arrays, place = resized(arrays, sizes, context, index), f"sample {index} of {source}"
        return Sample(
            arrays, f"sample {index}", known, place=place, id=index, written=as_written(label)
        )

    return Reader(len(spool), read, axes, classes=labelling.classes, notes=labelling.notes)


def _split(
    item: Any, axes: dict[str, int | None], source: object, context: Context
) -> Iterator[tuple[Arrays, Any]]:
    """An item is one sample without its batch axis, or a batch."""
    feed, labels = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
    feed = feed if isinstance(feed, Mapping) else {"array": feed}
    arrays = {}
    keys = match_names(feed, context, source)
    context.unused("arrays", [str(key) for key in feed if key not in keys.values()], source)
    for name, key in keys.items():
        array, axis, dims = np.asarray(feed[key]), axes[name], context.inputs[name].dims
        lacks_batch = axis is not None and dims is not None and array.ndim == len(dims) - 1
        arrays[name] = np.expand_dims(array, axis or 0) if lacks_batch else array
    count = max(
        (array.shape[axis] for n, array in arrays.items() if (axis := axes[n]) is not None),
        default=1,
    )
    for name, array in arrays.items():
        # A fixed-size input that does not grow with the batch is one value for all of it.
        if axes[name] is not None and array.shape[axes[name] or 0] != count:
            if array.shape != context.inputs[name].dims:
                raise TrtforgeError(
                    f'{source} gave "{name}" another number of samples than the rest.'
                )
            axes[name] = None
    written = [[None]] * count if labels is None else _rows(labels, count)
    names = [row if len(row) != 1 else row[0] if labels is None else str(row[0]) for row in written]
    for index, label in zip(range(count), names, strict=True):
        yield (
            {n: a if axes[n] is None else a.take([index], axes[n]) for n, a in arrays.items()},
            label,
        )


def _rows(labels: Any, count: int) -> list[list[Any]]:
    """Each sample's labels, of which one may have more than another, or none."""
    is_nested = isinstance(labels, list | tuple) and all(
        isinstance(e, list | tuple) for e in labels
    )
    if is_nested and len(labels) == count:
        return [np.ravel(own).tolist() for own in labels]
    return np.reshape(np.asarray(labels), (count, -1)).tolist()
