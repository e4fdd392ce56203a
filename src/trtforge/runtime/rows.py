"""Fitting any number of rows to the batch sizes that an engine was built for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trtforge.core.batching import Interface
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.samples import Infer
from trtforge.core.tensors import Array, Arrays


def check_feed(feed: dict[str, Any], interface: Interface) -> int:
    """The number of samples in a feed that suits the engine. Frozen inputs are taken out."""
    for name, value in interface.frozen.items():
        if name in feed and (given := feed.pop(name).tolist()) != value:
            raise TrtforgeError(
                f'"{name}" sets a shape, and the engine was built for {value}, not {given}.',
                "Put the new value in the data, and run `dvc repro`.",
            )
    if feed.keys() != interface.inputs.keys():
        raise TrtforgeError(
            f"the engine takes {listed(interface.given)}, and was given {listed(feed)}.",
            "Pass a dict with one array for each name.",
        )
    counts = {}
    for name, port in interface.inputs.items():
        shape, bounds = (
            tuple(feed[name].shape),
            list(zip(port.min_shape, port.max_shape, strict=True)),
        )
        if len(shape) != len(bounds) or not all(
            axis == port.batch_axis or low <= shape[axis] <= high
            for axis, (low, high) in enumerate(bounds)
        ):
            sizes = [str(low) if low == high else f"{low}..{high}" for low, high in bounds]
            if port.batch_axis is not None:
                sizes[port.batch_axis] = "batch"
            raise TrtforgeError(
                f'"{name}" has shape {list(shape)}, and the engine takes [{", ".join(sizes)}].',
                "Reshape it, or change `shapes` in params.yaml and run `dvc repro`.",
            )
        if port.batch_axis is not None:
            counts[name] = shape[port.batch_axis]
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise TrtforgeError(f"every input needs the same number of samples, above 0: got {counts}.")
    return next(iter(counts.values()), 1)


def batches(
    rows: int, interface: Interface, sizes: tuple[int, int]
) -> Iterator[tuple[int, int, int]]:
    """For each run: its first row, how many rows are real, and its batch size."""
    least, most = sizes
    if not least <= rows <= most:
        whole = [name for name, port in interface.outputs.items() if port.per_batch]
        if whole or (most == 1 and interface.only_batch):
            raise TrtforgeError(
                f"the engine cannot take {rows} samples, because its outputs cannot be split or "
                f"joined by sample: {listed(whole or interface.outputs)}.",
                f"Pass {most} at a time.",
            )
    for start in range(0, rows, most):
        real = min(most, rows - start)
        yield start, real, max(real, least)


def run_in_batches(
    infer: Infer,
    feed: Arrays,
    rows: int,
    interface: Interface,
    sizes: tuple[int, int],
    apply: Callable[..., Iterable[Any]] = map,
) -> Arrays:
    """Pad and split a feed to fit the engine, and join the outputs of its real rows.

    `apply` works like `map`, and may run several batches at once.
    """

    def run(span: tuple[int, int, int]) -> Arrays:
        start, real, batch = span
        part = feed
        if batch != rows or start:
            part = {
                name: _rows(feed[name], port.batch_axis, start, real, batch)
                for name, port in interface.inputs.items()
            }
        results, kept = infer(part), {}
        for name, port in interface.outputs.items():
            array = results[name]
            if port.batch_axis is not None and port.squeezed and batch == 1:
                array = np.expand_dims(array, port.batch_axis)
            if port.batch_axis is not None and real < batch:
                array = array.take(
                    range(array.shape[port.batch_axis] // batch * real), port.batch_axis
                )
            kept[name] = array
        return kept

    first, *others = spans = list(batches(rows, interface, sizes))
    if not others:
        return run(first)
    whole: Arrays = {}

    def run_into_place(span: tuple[int, int, int]) -> None:
        for name, array in run(span).items():
            if (axis := interface.outputs[name].batch_axis) is None:
                whole.setdefault(name, array)
                continue
            (start, real, _), shape = span, list(array.shape)
            each = shape[axis] // real
            shape[axis] = each * rows
            target = whole.get(name)
            if target is None:  # Of threads that get here together, the first one's array stays.
                target = whole.setdefault(name, np.empty(shape, array.dtype))
            if list(target.shape) != shape:
                raise TrtforgeError(
                    f'"{name}" has another shape in each batch.', f"Pass {sizes[1]} at a time."
                )
            _rows(target, axis, each * start, each * real, each * real)[...] = array

    deque(apply(run_into_place, spans), 0)
    return {name: whole[name] for name in interface.outputs}


def _rows(array: Array, axis: int | None, start: int, real: int, batch: int) -> Array:
    """A whole batch is a view. A short one is filled up with its last row."""
    if axis is None:
        return array
    if real == batch:
        return array[(slice(None),) * axis + (slice(start, start + real),)]
    return array.take(start + np.minimum(np.arange(batch), real - 1), axis)
