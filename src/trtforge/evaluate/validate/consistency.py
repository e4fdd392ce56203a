"""Checks that need no reference: a sample's output depends on that sample alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtforge.core.batching import Interface, join, split
from trtforge.core.config.limits import Tolerance
from trtforge.core.precisions import order_noise
from trtforge.core.samples import Infer
from trtforge.core.tensors import Arrays, is_float, portable, relative_error


class Difference(NamedTuple):
    """The output in which two runs differ most, and by how much."""

    output: str
    error: float

    @property
    def size(self) -> str:
        """The error in words."""
        return "by 100% or more" if self.error >= 1 else f"by up to {100 * self.error:.2g}%"


def check_consistency(
    infer: Infer,
    samples: Sequence[Arrays],
    interface: Interface,
    batch: int,
    tolerance: Tolerance,
    repeats: int = 1,
) -> list[str]:
    """`samples` should be one more than a batch, so that each row gets a new sample."""
    inputs, outputs = interface.inputs, interface.outputs
    rows = [samples[index % len(samples)] for index in range(batch + 1)]

    def run(feed: Arrays) -> list[Arrays]:
        return split(outputs, infer(feed), batch)

    feed = join(inputs, rows[:-1])
    first, shifted = run(feed), run(join(inputs, rows[1:]))
    changes = [found for _ in range(repeats) if (found := _differing(first, run(feed), tolerance))]
    if changes:
        worst = max(changes, key=lambda change: change.error)
        return [
            f'Output "{worst.output}" changes between runs on one input, or is not wholly written: '
            f"{len(changes)} of {repeats} runs differ, {worst.size}."
        ]
    if batch == 1 or not interface.separable:
        return []
    copies = run(join(inputs, rows[:1], batch))
    if found := _differing(copies, copies[:1] * batch, tolerance):
        return [
            f'Output "{found.output}" differs between rows that hold the same sample, {found.size}.'
        ]
    if found := _differing(first, [copies[0], *shifted[:-1]], tolerance):
        return [
            f'Output "{found.output}" for a sample depends on its neighbours or its row in the '
            f"batch, {found.size}."
        ]
    return []


def same_at_both_sizes(
    infer: Infer,
    samples: Sequence[Arrays],
    interface: Interface,
    sizes: tuple[int, int],
    tolerance: Tolerance,
) -> bool:
    """Whether a batch of the first size gives, at both its ends, what one of the second does."""
    inputs, outputs, (batch, other) = interface.inputs, interface.outputs, sizes
    rows = [samples[index % len(samples)] for index in range(batch)]
    whole = split(outputs, infer(join(inputs, rows)), batch)
    ends = split(outputs, infer(join(inputs, [rows[0], rows[-1]], other)), other)
    return not _differing([whole[0], whole[-1]], ends[:2], tolerance)


def _differing(
    first: Sequence[Arrays], second: Sequence[Arrays], limits: Tolerance
) -> Difference | None:
    """The largest difference that a change in the order of sums does not explain."""
    found = []
    for one, other in zip(first, second, strict=True):
        for name in (name for name in one if name in other):
            a, b, own = one[name], other[name], limits.of(name)
            if a.shape == b.shape and a.tobytes() == b.tobytes():
                continue
            if is_float(a.dtype):
                error, allowed = (
                    relative_error(portable(a), portable(b)),
                    order_noise(own.relative_error),
                )
            else:
                error = float(np.mean(a != b)) if a.shape == b.shape else math.inf
                allowed = 1 - own.min_agreement
            if error > allowed:
                found.append(Difference(name, error))
    return max(found, key=lambda difference: difference.error, default=None)
