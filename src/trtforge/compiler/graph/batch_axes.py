"""Find, by running a graph, which axis of each output belongs to the batch."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtforge.core.batching import Input, Output, join, split
from trtforge.core.samples import Infer
from trtforge.core.tensors import Array, Arrays, is_float, relative_error

# fp32 sums taken in another order differ by far less, and mixed samples by far more.
SAME = 1e-3
SAME_INTEGERS = 0.99
LEAST_ROWS, MOST_SWAPPED = 50, 0.05


class MixedSamples(Exception):
    """The error raised when an output for one sample changes with the others in the batch."""

    def __init__(self, output: str) -> None:
        self.output = output


def alike(actual: Array, expected: Array, tolerance: float = SAME) -> bool:
    """Return whether two fp32 runs gave the same output, but for the order of their sums."""
    if is_float(expected.dtype):
        is_near = relative_error(actual, expected) <= tolerance
        return is_near or _differ_in_ties(actual, expected, tolerance)
    if actual.shape != expected.shape:
        return False
    return not expected.size or np.mean(actual == expected) >= SAME_INTEGERS


def _differ_in_ties(actual: Array, expected: Array, tolerance: float) -> bool:
    """Whether two lists, sorted by a score in one column, have swapped a few rows that tie."""
    if actual.shape != expected.shape or expected.ndim < 2 or expected.shape[-2] < LEAST_ROWS:
        return False
    steps = np.diff(expected, axis=-2).reshape(-1, expected.shape[-1])
    for column in np.flatnonzero((steps <= 0).all(0) & (steps < 0).any(0)):
        scores = expected[..., column]
        if np.allclose(actual[..., column], scores, tolerance, 0):
            is_tied = np.diff(scores, append=scores[..., -1:]) >= -tolerance * abs(scores)
            is_tied[..., 1:] |= is_tied[..., :-1].copy()
            differs = ~np.isclose(actual, expected, tolerance, tolerance).all(-1)
            return bool(is_tied[differs].all() and differs.mean() <= MOST_SWAPPED)
    return False


def find_outputs(
    infer: Infer,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    ragged: set[str],
    tolerance: float = SAME,
) -> dict[str, Output]:
    """Find each output's batch axis, by comparing batches of 2 and 5 with single samples."""
    rows = [samples[index % len(samples)] for index in range(5)]
    alone = [infer(join(inputs, [row])) for row in rows]
    batches = {size: infer(join(inputs, rows[:size])) for size in (2, 5)}

    def explains(name: str, port: Output) -> bool:
        singles = [split({name: port}, {name: one[name]}, 1)[0][name] for one in alone]
        return all(
            alike(part[name], single, tolerance)
            for size, batch in batches.items()
            for part, single in zip(
                split({name: port}, {name: batch[name]}, size), singles, strict=False
            )
        )

    found = {}
    for name, array in batches[5].items():
        squeezed = alone[0][name].ndim == array.ndim - 1
        fitting = (port for port in _options(array, 5, squeezed) if explains(name, port))
        if name in ragged:  # Equal lengths in these samples would be chance.
            found[name] = Output(batch_axis=None, per_batch=True)
        elif port := next(fitting, None):
            found[name] = port
        else:
            raise MixedSamples(name)
    return found


def find_outputs_at(
    infer: Infer,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    batch: int,
    ragged: set[str],
) -> dict[str, Output]:
    """Find each output's batch axis at a fixed batch size, by comparing with batches of copies."""
    rows = [samples[index % len(samples)] for index in range(batch)]
    mixed = infer(join(inputs, rows))
    copies = {row: infer(join(inputs, [rows[row]], batch)) for row in {0, 1, batch - 1}}

    def explains(name: str, port: Output) -> bool:
        parts = split({name: port}, {name: mixed[name]}, batch)
        return all(
            alike(parts[row][name], split({name: port}, {name: copy[name]}, batch)[0][name])
            for row, copy in copies.items()
        )

    found = {}
    for name, array in mixed.items():
        fitting = (port for port in _options(array, batch) if explains(name, port))
        if name in ragged:
            found[name] = Output(batch_axis=None, per_batch=True)
        elif port := next(fitting, None):
            found[name] = port
        else:
            raise MixedSamples(name)
    return found


def _options(array: Array, batch: int, squeezed: bool = False) -> list[Output]:
    along = (
        Output(batch_axis=axis, rows=size // batch, squeezed=squeezed)
        for axis, size in enumerate(array.shape)
    )
    return [*along, Output(batch_axis=None)]
