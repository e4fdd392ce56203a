"""Fitting any number of rows to the batch sizes that an engine was built for."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trtforge.batching import Interface
from trtforge.errors import TrtforgeError, listed
from trtforge.samples import Infer
from trtforge.tensors import Arrays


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
    infer: Infer, feed: Arrays, rows: int, interface: Interface, sizes: tuple[int, int]
) -> Arrays:
    """Pad and split a feed to fit the engine, and join the outputs of its real rows."""
    pieces: dict[str, list[Any]] = {name: [] for name in interface.outputs}
    for start, real, batch in batches(rows, interface, sizes):
        part = feed
        if batch != rows or start:
            picks = np.minimum(np.arange(start, start + batch), rows - 1)
            part = {
                name: feed[name]
                if port.batch_axis is None
                else feed[name].take(picks, port.batch_axis)
                for name, port in interface.inputs.items()
            }
        results = infer(part)
        for name, port in interface.outputs.items():
            array = results[name]
            if port.batch_axis is not None and port.squeezed and batch == 1:
                array = np.expand_dims(array, port.batch_axis)
            if port.batch_axis is not None and real < batch:
                array = array.take(
                    range(array.shape[port.batch_axis] // batch * real), port.batch_axis
                )
            pieces[name].append(array)
    return {
        name: pieces[name][0]
        if port.batch_axis is None or len(pieces[name]) == 1
        else np.concatenate(pieces[name], port.batch_axis)
        for name, port in interface.outputs.items()
    }
