"""Samples checked against a model's inputs, and put in their types."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from trtforge.compiler.graph.walk import Declared
from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError
from trtforge.core.samples import Sample
from trtforge.core.tensors import Array, Arrays, Shape, cast_exactly, is_float, portable
from trtforge.core.threads import map_on_cores
from trtforge.ingest.datasets.reader import Axis, Reader


class Fitter:
    """Checks that samples suit the inputs and each other, at one point of the shape ranges."""

    def __init__(
        self,
        inputs: Mapping[str, Declared],
        batch_axes: Mapping[str, int | None],
        ranges: Mapping[Axis, Range],
        at: str | None,
        run: Callable[[Arrays, Mapping[str, int | None]], Arrays],
    ) -> None:
        """With no `at`, each sample has a size of its own. `run` gives a sample's outputs."""
        self.run, self.with_missing, self.with_infinity = run, set[str](), set[str]()
        self.inputs, self.batch_axes, self.at = inputs, batch_axes, at
        self.sizes = {axis: getattr(span, at or "opt") for axis, span in ranges.items()}
        self.shapes: dict[str, Shape] = {}
        self.notes: dict[str, None] = {}

    def read(self, reader: Reader, picks: Iterable[int]) -> Iterator[Sample]:
        """The samples at these places of the data, in the inputs' own types."""
        read = partial(reader.samples, sizes=self.sizes, at=self.at)
        groups = map_on_cores(read, picks) if reader.uses_threads else map(read, picks)
        for sample in chain.from_iterable(groups):
            fitted = {
                name: self._fit(name, sample.arrays[name], str(sample)) for name in self.inputs
            }
            self._check_missing(fitted, str(sample))
            self.with_infinity.update(n for n, array in fitted.items() if np.isinf(array).any())
            yield replace(sample, arrays=fitted)

    def _check_missing(self, arrays: Arrays, sample: str) -> None:
        """NaN is a missing value if the model deals with it, and otherwise a fault in the data."""
        if not (missing := [name for name, array in arrays.items() if np.isnan(array).any()]):
            return
        outputs = self.run(arrays, self.batch_axes)
        if spoiled := [name for name, array in outputs.items() if np.isnan(array).any()]:
            place = np.argwhere(np.isnan(arrays[missing[0]]))[0].tolist()
            raise TrtforgeError(
                f'"{missing[0]}" in {sample} holds NaN, or an empty cell, at {place}. The model '
                f'does not fill it in, and gives NaN in "{spoiled[0]}".',
                "Fill in missing values as you did for training, or remove that sample.",
            )
        self.with_missing.update(missing)
        for name in missing:
            self.notes[f'The data for "{name}" has missing values, which the model takes.'] = None

    def _fit(self, name: str, array: Array, sample: str) -> Array:
        port = self.inputs[name]
        if port.dims is not None and (
            array.ndim != len(port.dims)
            or any(
                isinstance(dim, int) and dim != size and axis != self.batch_axes[name]
                for axis, (dim, size) in enumerate(zip(port.dims, array.shape, strict=True))
            )
        ):
            raise TrtforgeError(
                f'input "{name}" is {port}, and {sample} has shape {list(array.shape)}.',
                "Give data of the input's shape.",
            )
        if array.shape != self.shapes.setdefault(name, array.shape) and self.at:
            raise TrtforgeError(
                f'"{name}" has shape {list(self.shapes[name])} in one sample and '
                f"{list(array.shape)} in {sample}.",
                "Pad the samples to one shape, or give the axis that varies under `shapes`.",
            )
        if not (is_float(port.dtype) and is_float(array.dtype)):
            return portable(cast_exactly(array, port.dtype, name, sample))
        with np.errstate(all="ignore"):
            rounded = portable(array.astype(port.dtype))
        if (np.isinf(rounded) != np.isinf(array)).any():
            raise TrtforgeError(
                f'"{name}" in {sample} holds values too large for {port.dtype}.',
                "Correct or remove that sample.",
            )
        if array.dtype.itemsize > port.dtype.itemsize and not np.array_equal(
            rounded, array, equal_nan=True
        ):
            self.notes[f'The {array.dtype} data for "{name}" was rounded to {port.dtype}.'] = None
        return rounded
