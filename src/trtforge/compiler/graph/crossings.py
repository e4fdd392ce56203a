"""The shapes of the tensors that pass between parts, found by running the model."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.widen import widened
from trtforge.core.batching import Crossing, Input, Interface, chunks, join
from trtforge.core.records.preprocessing import MASK
from trtforge.core.tensors import Array, Arrays, Shape

# An engine takes this many times the largest size that the data chose in the samples.
HEADROOM = 2


def fitted(sample: Arrays, inputs: Mapping[str, Input], end: str) -> Arrays:
    """Return a sample cut or repeated to `min_shape` or `max_shape`."""
    arrays, mask = dict(sample), sample.get(MASK, np.zeros(0))
    for name, port in inputs.items():
        for axis, size in enumerate(getattr(port, end)):
            is_masked = (axis, mask.ndim) == (1, 2) and sample[name].shape == mask.shape
            positions = _kept(arrays[name].shape[axis], size, mask[0] > 0 if is_masked else None)
            arrays[name] = arrays[name].take(positions, axis, mode="wrap")
    return arrays


def _kept(length: int, size: int, real: Array | None) -> Array:
    """The positions that make an axis this long. `real` marks those that are no padding.

    A cut drops padding first, and keeps the last real position, since a model such as BART's
    classifier looks for its text's end token.
    """
    if size >= length:
        return np.arange(size)
    rank = np.ones(length) if real is None else np.where(real, 1, 2)
    rank[np.flatnonzero(rank == 1)[-1:]] = 0
    return np.sort(np.argsort(rank, kind="stable")[:size])


class Observer:
    """Measures tensors on the samples, at each end of the shape ranges, and at two batch sizes."""

    def __init__(
        self,
        model: ModelProto,
        interface: Interface,
        names: Sequence[str],
        samples: Sequence[Arrays],
        libraries: Sequence[str],
    ) -> None:
        probe, inputs = widened(model), interface.inputs
        edit.add_outputs(probe, names)
        session, self.batch = Session(probe, libraries), interface.only_batch or 1
        self._inferred = edit.inferred(model)

        def shapes(rows: Sequence[Arrays], batch: int) -> dict[str, Shape]:
            found = session(join(inputs, rows, batch))
            self.not_tensors = [name for name in names if isinstance(found[name], list)]
            self.dtypes = {
                name: np.asarray(found[name]).dtype for name in {*names} - {*self.not_tensors}
            }
            return {name: np.shape(found[name]) for name in self.dtypes}

        self.usual = [shapes(rows, self.batch) for rows in chunks(samples, self.batch)]
        self._growth = max(math.prod(p.max_shape) / math.prod(p.shape) for p in inputs.values())
        has_range = any(port.min_shape != port.max_shape for port in inputs.values())
        self._ends = []
        for end in ("min_shape", "shape", "max_shape") if has_range else ("shape",):
            row = fitted(samples[0], inputs, end)
            one = shapes([row], self.batch)
            self._ends.append((one, one if interface.only_batch else shapes([row], 2)))
        self._ends *= 3 // len(self._ends)

    def ragged_axes(self, name: str) -> list[int]:
        """Return the axes seen to vary or, if none did, the first that the graph does not fix."""
        seen = [each[name] for each in self.usual]
        if varying := [
            axis for axis, sizes in enumerate(zip(*seen, strict=False)) if len({*sizes}) > 1
        ]:
            return varying
        dims = self._inferred[name].type.tensor_type.shape.dim if name in self._inferred else ()
        unknown = [
            axis for axis, dim in enumerate(dims) if not (dim.dim_value or dim.dim_param == "batch")
        ]
        return (unknown or [0])[: min(1, len(seen[0]))]

    def crossings(self, names: Sequence[str], ragged: set[str]) -> dict[str, Crossing]:
        """Return the shape ranges of one engine's inputs.

        Sizes that the data decides keep their proportions.
        """
        chosen = {
            (name, axis): max(1, *(each[name][axis] for each in self.usual))
            for name in names
            if name in ragged
            for axis in self.ragged_axes(name)
        }
        unit, found = min(chosen.values(), default=1), {}
        for name in names:
            one, two = (np.array([end[n][name] for end in self._ends], int) for n in (0, 1))
            fixed, each = 2 * one - two, two - one
            for axis in (axis for own, axis in chosen if own == name):
                size = chosen[name, axis]
                span = np.array([size // unit, size, size * math.ceil(HEADROOM * self._growth)])
                # Rows are found in every sample, and a length is that of the longest.
                grows = np.array([0, 1, 1]) * (
                    axis == 0 and self._ends[0][0] is not self._ends[0][1]
                )
                fixed[:, axis], each[:, axis] = span * (1 - grows), span * grows
            found[name] = Crossing(fixed=fixed.tolist(), per_sample=each.tolist())
        return found
