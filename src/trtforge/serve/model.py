"""The three steps from an item to its answer: encode, run and answer. Any thread may call them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trtforge.core.batching import Input, join, split
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.logs import log
from trtforge.core.tensors import Arrays, cast_exactly, is_float
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.rows import check_feed
from trtforge.tasks.item import Note, Window
from trtforge.tasks.task import Task

if TYPE_CHECKING:
    from trtforge.serve.gpu_images import GpuImageEncoder

MOST_AT_ONCE = 6
MASKED = -1e4  # What validation scores in place of minus infinity.


class Faulty(dict[str, Any]):
    """A window's outputs, of which some value is not finite."""


class Model:
    """A loaded program with its task, which together turn items into answers."""

    def __init__(
        self,
        contexts: ContextPool,
        task: Task,
        ports: Mapping[str, Input] | None = None,
        *,
        takes_arrays: bool = False,
        seed: int | None = 0,
    ) -> None:
        """`ports` say how the task's arrays become the engine's, if not as in validation."""
        self.contexts, self.task, self._interface = contexts, task, contexts.interface
        self.ports = self._interface.given if ports is None else ports
        self.images: GpuImageEncoder | None = None
        """Set where JPEG files are decoded on the GPU."""
        self._takes_arrays, self._random = takes_arrays, np.random.default_rng(seed)
        self._given = self._interface.model_copy(update={"inputs": self._interface.given})
        self._least, self.batch = contexts.sizes
        if task.preprocessing.buckets:
            contexts.keep_shapes(len(task.preprocessing.buckets))
        if not self._interface.separable:
            if self._least > 1:
                raise TrtforgeError(
                    f"this engine runs {self._least} samples at once, and its outputs cannot be "
                    "split by sample.",
                    "Add 1 to `batch_sizes`, and use that bundle.",
                )
            self.batch = 1
        # Raw outputs are passed on as they are. An answer that is read from them must be sound.
        read = task.preprocessing.outputs.values() or self._interface.outputs
        self._read = [name for name in self._interface.outputs if name in read and not task.is_raw]

    @property
    def width(self) -> int:
        """How many batches are best run at once."""
        return self.images.width if self.images else min(self.contexts.width, MOST_AT_ONCE)

    def decode_on_gpu(self) -> None:
        """From now on, have the GPU decode and resize JPEG files."""
        with explained("the GPU cannot decode.", "Install trtforge-serving's extra: images."):
            from trtforge.serve.gpu_images import GpuImageEncoder

            self.images = GpuImageEncoder(self.contexts, self.task, self.ports)

    def prefer_gpu_decoding(self) -> None:
        """The same if this machine can, and else a warning."""
        try:
            self.decode_on_gpu()
        except TrtforgeError as error:
            log.warning(f"JPEG files are decoded on the CPU, which is slower: {error}")

    def encode(self, item: Any, note: Note, on_cpu: bool = False) -> list[Window]:
        """An item's windows, in the engine's types. One that the GPU decodes has no arrays yet."""
        if self._takes_arrays:
            return [Window(self._sample(item))]
        if self.images and not on_cpu and (window := self.images.window(item, note)):
            return [window]
        return [
            Window({n: port.typed(each.arrays[n]) for n, port in self.ports.items()}, each.about)
            for each in self.task.encode(item, note)
        ]

    def kind(self, window: Window) -> Hashable:
        """What windows must share to be in one batch."""
        if not window.arrays:
            return window.about.input
        return tuple(
            (array.shape, array.tobytes() if self.ports[name].batch_axis is None else None)
            for name, array in window.arrays.items()
        )

    def run(self, windows: Sequence[Window]) -> Sequence[Arrays | None]:
        """The outputs of one batch of a kind. None for a file that the GPU could not decode."""
        size, decoded = self.size_for(len(windows)), [True] * len(windows)
        if self.images and not windows[0].arrays:
            found, decoded = self.images.run(windows, size)
        else:
            feed = join(self.ports, [window.arrays for window in windows], size)
            found = self.contexts.run(self._interface.with_noise(feed, self._random))
        if not found:
            return [None] * len(windows)
        outputs = {name: found[name] for name in self._interface.outputs}
        rows = split(self._interface.outputs, outputs, size)
        if not self._is_finite(outputs):
            rows = [row if self._is_finite(row) else Faulty(row) for row in rows]
        return [row if is_decoded else None for row, is_decoded in zip(rows, decoded, strict=False)]

    def answers(
        self,
        items: Sequence[tuple[Sequence[Arrays], Sequence[Any]]],
        min_score: float | None = None,
    ) -> list[Any]:
        """In a form that JSON can hold, from each item's outputs and its windows' `about`."""
        sound = [[self._sound(o) if isinstance(o, Faulty) else o for o in own] for own, _ in items]
        return self.task.answers_from(sound, [abouts for _, abouts in items], min_score)

    def size_for(self, count: int) -> int:
        """A dynamic engine compiles kernels for each batch size that it sees, so it gets few."""
        size = count if self.contexts.device is None else 1 << (count - 1).bit_length()
        return min(max(size, self._least), self.batch)

    def _is_finite(self, outputs: Arrays) -> bool:
        return all(np.isfinite(outputs[name]).all() for name in self._read)

    def _sound(self, outputs: Arrays) -> Arrays:
        """Minus infinity masks a choice. Anything else would give an answer that means nothing."""
        floats = {n: outputs[n].astype("f") for n in self._read if is_float(outputs[n].dtype)}
        if broken := [name for name, array in floats.items() if not (array < np.inf).all()]:
            raise TrtforgeError(
                f"the model gave NaN or infinity in {listed(broken)}.",
                "Check the item. If it is sound, add it to the data and validate again.",
            )
        return outputs | {n: np.nan_to_num(array, neginf=MASKED) for n, array in floats.items()}

    def _sample(self, item: Any) -> Arrays:
        """One sample's array, or its arrays by name, each without its batch axis."""
        columns = self.task.preprocessing.columns
        given = _from_row(item, columns, self.ports) if columns else item
        given = given if isinstance(given, Mapping) else {next(iter(self.ports)): given}
        feed = {name: np.asarray(value) for name, value in given.items()}
        for name, port in self.ports.items():
            if name in feed:
                # Python's numbers and a table's have no type of their own, and so are rounded.
                is_untyped = columns or isinstance(given[name], list | tuple | float)
                if is_untyped and is_float(port.dtype) and is_float(feed[name].dtype):
                    feed[name] = _rounded(feed[name], port, name)
                feed[name] = cast_exactly(feed[name], np.dtype(port.dtype), name)
                if port.batch_axis is not None:
                    feed[name] = _with_batch_axis(feed[name], port, name)
        check_feed(feed, self._given)
        return {name: feed[name] for name in self.ports}


def _from_row(item: Any, columns: Mapping[str, Sequence[str]], ports: Mapping[str, Input]) -> Any:
    """The inputs in a row that has its values by column name. Any other item stays as it is."""
    if not hasattr(item, "keys"):
        names = [name for own in columns.values() for name in own]
        if isinstance(item, list | tuple) and np.ndim(item) == 1 and len(item) != len(names):
            raise TrtforgeError(
                f"the row has {len(item)} values, and the model takes {len(names)}.",
                f"Give {listed(names)}, in that order.",
            )
        return item
    row = dict(item)
    if lacking := [name for own in columns.values() for name in own if name not in row]:
        if row.keys() == ports.keys():
            return row
        raise TrtforgeError(f"the row has no column {listed(lacking)}.", "Give every feature.")
    return {
        name: np.reshape([row[column] for column in own], ports[name].shape[1:])
        for name, own in columns.items()
    }


def _rounded(array: Any, port: Input, name: str) -> Any:
    with np.errstate(over="ignore"):
        rounded = array.astype(port.dtype)
    if (np.isinf(rounded) != np.isinf(array)).any():
        raise TrtforgeError(f'"{name}" holds values too large for {port.dtype}.', "Correct them.")
    return rounded


def _with_batch_axis(array: Any, port: Input, name: str) -> Any:
    wanted = [size for axis, size in enumerate(port.shape) if axis != port.batch_axis]
    if array.ndim != len(wanted):
        raise TrtforgeError(
            f'"{name}" has shape {list(array.shape)}, and one sample is like {wanted}.',
            "Give each sample as an item of its own, with no batch axis.",
        )
    return np.expand_dims(array, port.batch_axis or 0)
