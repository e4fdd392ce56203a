"""A model's inputs and outputs, and how samples join into a batch and split out of one.

A sample keeps its batch axis, at size 1.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, model_validator

from trtforge.core.tensors import Array, Arrays, Shape

T = TypeVar("T")
Noise = Literal["normal", "uniform"]


class Pixels(BaseModel):
    """The exported model's input is `pixel * gain + offset`, with one number for each channel."""

    gain: list[float]
    offset: list[float]
    channels_last: bool

    def arrays(self) -> tuple[Array, Array]:
        """The gain and the offset, shaped to broadcast over a batch of images."""
        shape = (1, 1, 1, -1) if self.channels_last else (1, -1, 1, 1)
        return np.array(self.gain, "f").reshape(shape), np.array(self.offset, "f").reshape(shape)


class Input(BaseModel):
    """One of a model's inputs, with the shapes of one sample."""

    dtype: str
    batch_axis: int | None
    """None where one value serves the whole batch."""
    min_shape: Shape
    shape: Shape
    max_shape: Shape
    pixels: Pixels | None = None
    """Set where the graph takes raw pixels, and does this to them itself."""
    noise: Noise | None = None
    """Set where it stands for a random operator, and is drawn rather than given."""
    takes_missing: bool = False
    """Whether the model was validated with NaN here, as a missing value."""
    takes_infinity: bool = True
    """False where the data had no infinite value here. Earlier releases did not record that."""

    def drawn(self, random: np.random.Generator, batch: int) -> Array:
        """The noise for some samples."""
        draw = random.standard_normal if self.noise == "normal" else random.random
        return draw(self.batched(self.shape, batch), np.float32)

    def typed(self, stored: Array) -> Array:
        """A stored sample as the graph takes it."""
        if self.pixels:
            gain, offset = self.pixels.arrays()
            stored = np.rint((stored - offset) / gain).clip(0, 255)
        return stored.astype(self.dtype, copy=False)

    def as_exported(self, array: Array) -> Array:
        """The reverse of `typed`: raw pixels become the floats that the exported model takes."""
        if not self.pixels:
            return array
        gain, offset = self.pixels.arrays()
        return array * gain + offset

    def batched(self, shape: Shape, batch: int) -> Shape:
        """One sample's shape, at a batch size."""
        return tuple(batch if axis == self.batch_axis else n for axis, n in enumerate(shape))


class Output(BaseModel):
    """How one of a model's outputs splits into samples."""

    batch_axis: int | None
    """The axis that splits into equal parts, one per sample."""
    rows: int = 1
    """The size of each sample's part."""
    squeezed: bool = False
    """The batch axis vanishes at batch size 1."""
    per_batch: bool = False
    """It has no batch axis, yet depends on every sample, as the output of NonZero does."""
    selected: bool = False
    """The data decides what it holds or how long it is, so rounding may change either."""
    set_axis: int | None = None
    """For one whose rows are what was selected, such as boxes: the axis that they lie along."""


class Crossing(BaseModel):
    """The min, opt and max shape of a tensor that an engine takes from an earlier part."""

    fixed: tuple[Shape, Shape, Shape]
    per_sample: tuple[Shape, Shape, Shape]
    """Each sample of the batch adds this."""


class Part(BaseModel):
    """A piece of a model that TensorRT cannot run whole."""

    runs_on: Literal["engine", "host"]
    inputs: list[str]
    outputs: list[str]
    multiply_adds: float
    """Its share of the model's."""
    because_of: list[str] = []
    """For the host: the operators that no engine can run."""
    has_kernels: bool = False
    """For the host: where there is a GPU, our own kernels run it there."""
    crossings: dict[str, Crossing] = {}
    ragged: bool = False
    """For an engine: the data decides the size of some input."""


class DriverRecord(BaseModel):
    """Which driver runs a model's graphs, and what it must know of them."""

    name: str = "single"
    options: dict[str, Any] = {}


class Interface(BaseModel):
    """What a model takes and gives, and the graphs and the driver that it is made of."""

    inputs: dict[str, Input]
    outputs: dict[str, Output]
    frozen: dict[str, Any] = {}
    """Inputs of the source model that became constants, with their values."""
    only_batch: int | None = None
    """The one batch size at which the model is right, if it has only one."""
    only_batch_reason: str = ""
    was_quantized: bool = False
    """The source was, in a form that TensorRT does not take, and went back to floats."""
    parts: list[Part] = []
    """In the order in which they run. Empty where the whole graph is one engine."""
    driver: DriverRecord = DriverRecord()
    validation_only: list[str] = []
    """The inputs and outputs that a caller never sees."""

    @model_validator(mode="before")
    @classmethod
    def _from_schema_3(cls, stored: Any) -> Any:
        """Manifests up to schema 3 name no driver. They have `parts`, and perhaps a `loop`."""
        if isinstance(stored, dict) and "driver" not in stored and stored.get("parts"):
            loop = stored.get("loop")
            return stored | {
                "driver": {"name": "loop", "options": loop} if loop else {"name": "sequence"}
            }
        return stored

    @property
    def graphs(self) -> list[Part | None]:
        """Its parts or, where it has none, None for its whole graph."""
        return [*self.parts] or [None]

    @property
    def has_host_parts(self) -> bool:
        """Whether ONNX Runtime runs some of it."""
        return any(part.runs_on == "host" for part in self.parts)

    @property
    def inner_tensors(self) -> set[str]:
        """The graph's outputs that only pass between its parts."""
        passed = {name for part in self.parts for name in (*part.outputs, *part.crossings)}
        return passed - self.outputs.keys()

    @property
    def served(self) -> "Interface":
        """Without what it takes and gives only for validation."""
        inputs, outputs = (
            {name: port for name, port in ports.items() if name not in self.validation_only}
            for ports in (self.inputs, self.outputs)
        )
        return self.model_copy(update={"inputs": inputs, "outputs": outputs})

    @property
    def handoffs(self) -> list[str]:
        """What engines pass to the host, where that selects. Validation looks at these too."""
        made = [name for p in self.parts if p.runs_on == "engine" for name in p.outputs]
        read = {name for p in self.parts if p.runs_on == "host" for name in p.inputs}
        selects = any(output.selected for output in self.outputs.values())
        return [name for name in made if name in read and selects]

    @property
    def given(self) -> dict[str, Input]:
        """The inputs that a caller gives."""
        return {name: port for name, port in self.inputs.items() if not port.noise}

    @property
    def draws_noise(self) -> bool:
        """Whether some input stands for a random operator."""
        return len(self.given) < len(self.inputs)

    def with_noise(self, feed: Arrays, random: np.random.Generator) -> Arrays:
        """A feed with fresh numbers for each noise input that it lacks."""
        counts = (
            feed[name].shape[port.batch_axis]
            for name, port in self.given.items()
            if port.batch_axis is not None and name in feed and feed[name].ndim > port.batch_axis
        )
        rows = next(counts, 1)
        lacking = {n: port for n, port in self.inputs.items() if port.noise and n not in feed}
        return feed | {name: port.drawn(random, rows) for name, port in lacking.items()}

    @property
    def separable(self) -> bool:
        """Whether every output can be split into each sample's own part."""
        return not any(output.per_batch for output in self.outputs.values())

    def typed(self, feed: Arrays) -> Arrays:
        """Stored samples in the graph's own types, which may be narrower than the source's."""
        return {name: port.typed(feed[name]) for name, port in self.inputs.items()}

    def batch_range(self, wanted: tuple[int, int] | None, batch: int) -> tuple[int, int]:
        """The sizes of one engine: a dynamic profile's, if the model can take more than one."""
        return (not self.only_batch and wanted) or (batch, batch)

    def refusal(self, batch: int) -> str | None:
        """Why the model cannot run at this batch size, if it cannot."""
        if self.only_batch in (None, batch):
            return None
        return (
            f"The model cannot run at batch size {batch}.\n{self.only_batch_reason}\n"
            f"Export it again with a dynamic batch axis, or set batch_sizes: [{self.only_batch}] "
            "in params.yaml."
        )


def join(inputs: Mapping[str, Input], samples: Sequence[Arrays], batch: int = 0) -> Arrays:
    """One feed from samples. The last sample fills any rows that are left up to `batch`."""
    rows = [*samples, *[samples[-1]] * (batch - len(samples))]
    return {
        name: rows[0][name]
        if port.batch_axis is None
        else np.concatenate([row[name] for row in rows], port.batch_axis)
        for name, port in inputs.items()
    }


def split(outputs: Mapping[str, Output], arrays: Arrays, batch: int) -> list[Arrays]:
    """Each sample's own outputs. One that has no batch axis goes whole to every sample."""
    parts = {name: _parts(outputs.get(name), array, batch) for name, array in arrays.items()}
    return [{name: rows[row] for name, rows in parts.items()} for row in range(batch)]


def _parts(port: Output | None, array: Array, batch: int) -> list[Array]:
    if port is None or port.batch_axis is None:
        return [array] * batch
    if port.squeezed and batch == 1:
        return [np.expand_dims(array, port.batch_axis)]
    if port.batch_axis >= array.ndim:  # A wrong shape, which validation reports.
        return [array] * batch
    return np.array_split(array, batch, port.batch_axis)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items. The last may be shorter."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
