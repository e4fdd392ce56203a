"""Checks that need no reference: a sample's output depends on that sample alone."""

from collections.abc import Sequence

import numpy as np

from trtforge.batching import Interface, join, split
from trtforge.config.limits import Tolerance
from trtforge.samples import Infer
from trtforge.tensors import Arrays, is_float, relative_error

# Rows may be summed in different orders, but that costs far less than the precision does.
SHARE_OF_TOLERANCE = 0.25
COARSEST = 1e-2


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

    def run(chosen: Sequence[Arrays]) -> list[Arrays]:
        return split(outputs, infer(join(inputs, chosen, batch)), batch)

    def differing(first: Sequence[Arrays], second: Sequence[Arrays]) -> str | None:
        for name in outputs:
            limits = tolerance.of(name)
            for one, other in zip(first, second, strict=True):
                a, b = one[name], other[name]
                if is_float(a.dtype):
                    allowed = min(SHARE_OF_TOLERANCE * limits.relative_error, COARSEST)
                    if relative_error(a, b) > allowed:
                        return name
                elif a.shape != b.shape or np.sum(a != b) > (1 - limits.min_agreement) * a.size:
                    return name
        return None

    first, shifted = run(rows[:-1]), run(rows[1:])
    for _ in range(repeats):
        if name := differing(first, run(rows[:-1])):
            return [f'Output "{name}" changes between runs on one input, or is not wholly written.']
    if batch == 1 or not interface.separable:
        return []
    copies = run(rows[:1])
    if name := differing(copies, copies[:1] * batch):
        return [f'Output "{name}" differs between rows that hold the same sample.']
    if name := differing(first, [copies[0], *shifted[:-1]]):
        return [f'Output "{name}" for a sample depends on its neighbours or its row in the batch.']
    return []
