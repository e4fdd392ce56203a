"""`.npz` and `.npy` files, read from disk one sample at a time."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.compiler.graph.batch_axes import MixedSamples, find_outputs
from trtforge.core.batching import Input
from trtforge.core.errors import RunError, TrtforgeError, explained, listed
from trtforge.core.samples import Sample
from trtforge.core.tensors import Array, Arrays, Shape
from trtforge.ingest.datasets.axes import named_batch_axis
from trtforge.ingest.datasets.labels import as_written, read_labels
from trtforge.ingest.datasets.reader import Context, Reader, Sizes
from trtforge.tasks.readers.folders import check_count

LABEL_KEYS = ("label", "labels", "y", "target", "targets")
ID_KEYS = ("id", "ids")


@dataclass(frozen=True)
class Layout:
    """How an array's samples lie. With no `axis` the array is one value for all of them."""

    axis: int | None
    batch_axis: int | None
    stacked: bool = False
    """The samples lie along an extra first axis, which the model does not have."""

    def take(self, array: Array, index: int) -> Array:
        """One sample of a stored array."""
        if self.axis is None:
            return np.array(array)
        rows = array[(slice(None),) * self.axis + (slice(index, index + 1),)]
        return np.array(rows[0] if self.stacked else rows)


def read_arrays(file: Path, context: Context, labelled: bool) -> Reader:
    """Find which axis of each array holds the samples, and read them along it."""
    way_out = "Save it again with numpy.savez, with numbers only."
    with explained(f"cannot read {file}.", way_out):
        stored = _unpack(file, context)
        shapes = {key: _open(path).shape for key, path in stored.items()}
    label_key = next(
        (key for key in LABEL_KEYS if key in stored and key not in context.inputs), None
    )
    spare = [key for key in stored if key not in context.inputs]
    id_key = next(
        (key for key in ID_KEYS if key in spare and len(stored) > 1 + bool(label_key)), None
    )
    keys = match_names([key for key in stored if key not in (label_key, id_key)], context, file)
    options = {name: _layouts(name, shapes[key], context, file) for name, key in keys.items()}

    def take(layouts: Mapping[str, Layout], index: int) -> Arrays:
        return {
            name: layout.take(_open(stored[keys[name]]), index) for name, layout in layouts.items()
        }

    candidates = []
    for choice in islice(product(*options.values()), 4096):
        layouts = dict(zip(options, choice, strict=True))
        counts = {
            shapes[keys[name]][layout.axis]
            for name, layout in layouts.items()
            if layout.axis is not None
        }
        if len(counts) == 1:
            candidates.append((layouts, counts.pop()))
    if not candidates:
        found = ", ".join(f'"{key}" {list(shapes[key])}' for key in keys.values())
        raise TrtforgeError(
            f"the arrays in {file} do not hold one number of samples: {found}.",
            "Give every input the same number of samples, along its batch axis.",
        )
    layouts, count = candidates[0]
    if len(candidates) > 1 and any(named_batch_axis(name, context) is None for name in layouts):
        trials = ((c, [take(c[0], index) for index in range(min(c[1], 5))]) for c in candidates[:8])
        layouts, count = next(
            (c for c, rows in trials if _independent(c[0], rows, context)), candidates[0]
        )
    check_count(count, file)
    _refuse_uneven(layouts, {name: shapes[key] for name, key in keys.items()}, count, context, file)
    for name in (name for name, layout in layouts.items() if layout.axis is None and count > 1):
        context.note(f'"{name}" has no batch axis, so its one value serves every sample.')
    labelled &= label_key is not None
    ids = _open(stored[id_key]) if id_key and shapes[id_key] == (count,) else None
    read_keys = {*keys.values(), label_key if labelled else "", "" if ids is None else id_key}
    context.unused("arrays", sorted(stored.keys() - read_keys), file)
    written = _open(stored[label_key]) if label_key and labelled else np.zeros(0)
    # Several numbers for a sample are no class, and only a metric can use them.
    several = written.ndim > 1 and len(written) == count < written.size
    if several and context.parses_labels:
        several, written = False, np.array([_as_list(row) for row in written])
    elif several and not (context.settings.has_metric and not context.has_class_labels):
        several, written = False, written if context.has_class_labels else np.zeros(0)
        context.unused("arrays", [] if written.size else [label_key or ""], file)
    labels = [] if several else [_as_text(label) for label in written.ravel()]
    if labels and len(labels) != count:
        raise TrtforgeError(
            f'"{label_key}" in {file} has {len(labels)} values for {count} samples.',
            "Give one class for each sample, or set `labels: none`. For several values a sample, "
            "set `task: multi-label-classification` or `task: regression`.",
        )
    labelling = read_labels(labels, context)

    def read(index: int, sizes: Sizes) -> Sample:
        label = labelling.values.get(labels[index]) if labels else None
        arrays = resized(take(layouts, index), sizes, context, index)
        label = written[index].tolist() if several else label
        own: dict[str, Any] = {
            "id": index if ids is None else _as_text(ids[index]),
            "place": f"row {index} of {file}",
        }
        text = as_written(labels[index]) if labels else None
        return Sample(arrays, f"sample {index}", label, written=text, **own)

    axes = {name: layout.batch_axis for name, layout in layouts.items()}
    return Reader(count, read, axes, classes=labelling.classes, notes=labelling.notes)


def _as_text(label: Any) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label.item())


def _as_list(row: Any) -> str:
    return json.dumps([_as_text(value) for value in row.ravel()], ensure_ascii=False)


def _refuse_uneven(
    layouts: Mapping[str, Layout],
    shapes: Mapping[str, Shape],
    count: int,
    context: Context,
    file: Path,
) -> None:
    """An array with a row too few must not pass for one value, or be read along another axis."""
    rows = {
        name: shape[0]
        for name, shape in shapes.items()
        if named_batch_axis(name, context) is None and name not in context.settings.batch_axis
        if shape and not isinstance((context.inputs[name].dims or [None])[0], int)
    }
    rows |= {name: count for name, layout in layouts.items() if layout.axis == 0}
    odd = [name for name in rows if layouts[name].axis != 0]
    if odd and any(
        0 < abs(rows[name] - n) <= max(2, n // 5) for name in odd for n in rows.values()
    ):
        found = ", ".join(f'"{name}" has {n}' for name, n in rows.items())
        raise TrtforgeError(
            f"the arrays in {file} do not hold one number of samples: {found}.",
            "Give every input the same number. If one is a single value for all samples, say so "
            f'with `batch_axis: {{"{odd[0]}": none}}`.',
        )


def resized(arrays: Arrays, sizes: Sizes, context: Context, sample: int) -> Arrays:
    """Cut or repeat along the axes that have a size."""
    arrays = dict(arrays)
    for (name, axis), size in sizes.items():
        if axis < arrays[name].ndim and (own := arrays[name].shape[axis]) != size:
            if not own:
                raise TrtforgeError(
                    f'shapes: axis {axis} of "{name}" is to have the size {size}, but it is empty '
                    f"in sample {sample}, so there is nothing to repeat.",
                    "Give samples that have at least one step there. They are cut to reach a "
                    "`min` of 0.",
                )
            arrays[name] = arrays[name].take(np.arange(size), axis, mode="wrap")
            done = "cut" if own > size else "repeated"
            context.tally(f'Axis {axis} of "{name}" was {done} to {size} in {{}}.', sample)
    return arrays


def match_names(keys: Iterable[str], context: Context, source: object) -> dict[str, str]:
    """The key for each input: its name, or the only key where there is only one input."""
    keys = list(keys)
    if len(keys) == len(context.inputs) == 1:
        return {next(iter(context.inputs)): keys[0]}
    if missing := [name for name in context.inputs if name not in keys]:
        raise TrtforgeError(
            f"{source} has no array for the input {listed(missing)}. It has {listed(keys)}.",
            f"Name its arrays after the model's inputs: {listed(context.inputs)}.",
        )
    return {name: name for name in context.inputs}


def _unpack(file: Path, context: Context) -> dict[str, Path]:
    if file.suffix.lower() == ".npy":
        return {file.name: file}
    stored, folder = {}, Path(tempfile.mkdtemp(dir=context.scratch))
    with zipfile.ZipFile(file) as archive:
        for number, member in enumerate(archive.namelist()):
            path = stored[member.removesuffix(".npy")] = folder / f"{number}.npy"
            with archive.open(member) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
    return stored


def _open(path: Path) -> Array:
    # Mapped anew for each sample, so that pages already read do not add up.
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _layouts(name: str, shape: Shape, context: Context, file: Path) -> list[Layout]:
    """Every way in which the array could hold samples of the input, the likeliest first."""
    port, named = context.inputs[name], named_batch_axis(name, context)
    dims = (None,) * len(shape) if port.dims is None else port.dims
    if context.settings.batch_axis.get(name) == "none":
        return [Layout(None, None)]

    def fits(sizes: Shape, but: int | None = None) -> bool:
        return len(sizes) == len(dims) and all(
            axis == but or not isinstance(dim, int) or dim == size
            for axis, (dim, size) in enumerate(zip(dims, sizes, strict=True))
        )

    axes = range(len(dims)) if named is None else [named]
    # A fixed size other than 1 is a batch only on the first axis.
    open_axes = [a for a in axes if a in (0, named) or dims[a] == 1 or not isinstance(dims[a], int)]
    along = [Layout(axis, axis) for axis in open_axes if fits(shape, axis)]
    # An array of exactly the declared, fixed shape is more likely one value than many samples.
    if named is None and fits(shape):
        along.insert(0 if shape == dims else len(along), Layout(None, None))
    if shape and fits(shape[1:]):
        batch_axis = next((axis for axis in open_axes if shape[1 + axis] == 1), None)
        along.append(Layout(0, batch_axis, stacked=True))
    if not along:
        swapped = len(shape) == 4 and any(
            fits(tuple(shape[axis] for axis in order), 0) for order in ((0, 3, 1, 2), (0, 2, 3, 1))
        )
        raise TrtforgeError(
            f'input "{name}" is {port}, and its array in {file} has shape {list(shape)}.',
            "Its channels are on another axis: transpose it."
            if swapped
            else "Give an array of the input's shape, with the samples along the batch axis.",
        )
    return along


def _independent(layouts: Mapping[str, Layout], rows: list[Arrays], context: Context) -> bool:
    """Whether the model treats these as separate samples. Only running it can tell."""
    if (
        context.noise
        or len(rows) < 2
        or all(layout.batch_axis is None for layout in layouts.values())
    ):
        return False
    inputs = {
        name: Input(dtype="", batch_axis=layout.batch_axis, min_shape=(), shape=(), max_shape=())
        for name, layout in layouts.items()
    }
    try:
        find_outputs(context.open_session(), inputs, rows, set())
    except (MixedSamples, RunError):
        return False
    return True
