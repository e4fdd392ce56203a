"""The three steps from an item to its answer: encode, run and answer. Any thread may call them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trtforge.core.batching import Input, join, split
from trtforge.core.errors import TrtforgeError, UnsupportedError, explained, listed
from trtforge.core.logs import log
from trtforge.core.tensors import Arrays, cast_exactly, is_float
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.gpu.cuda import Step
from trtforge.runtime.gpu.pixels import GpuImage
from trtforge.runtime.rows import check_feed
from trtforge.runtime.tensorrt.runner import Runner
from trtforge.tasks.item import Note, Window
from trtforge.tasks.task import Task

if TYPE_CHECKING:
    from trtforge.serve.gpu_answers import GpuAnswers
    from trtforge.serve.gpu_images import GpuImageEncoder

MOST_AT_ONCE = 6
KEPT_SHAPES = 8  # Where an input's shape follows its item's, a new one costs a CUDA graph.
NEEDS_IMAGES = "Install trtforge-serving's extra: images."
MASKED = -1e4  # What validation scores in place of minus infinity.


class Faulty(dict[str, Any]):
    """A window's outputs, of which some value is not finite."""


class Answered(NamedTuple):
    """An answer that the GPU has found, in place of its window's outputs."""

    plain: Callable[[], Any]


Launch = Callable[[Runner, Sequence[Step]], list[Answered] | None]
"""Launches an engine after some steps. With None, the answers are to be made from its outputs."""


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
        """Set where the GPU resizes images."""
        self.postprocessing: GpuAnswers | None = None
        """Set where the GPU makes the answers."""
        self._takes_arrays, self._random = takes_arrays, np.random.default_rng(seed)
        self._given = self._interface.model_copy(update={"inputs": self._interface.given})
        self._least, self.batch = contexts.sizes
        if task.preprocessing.buckets or task.preprocessing.varies:
            contexts.keep_shapes(len(task.preprocessing.buckets) or KEPT_SHAPES)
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
        return min(self.contexts.width, MOST_AT_ONCE)

    def use_gpu(self, decode: bool) -> None:
        """Resize images and postprocess on the GPU, as far as this model and machine allow.

        With `decode`, the GPU decodes JPEG files too.
        """
        if self.contexts.device is None or self.task.preprocessing.kind != "image":
            return
        starts = {
            "Images are resized": self.resize_on_gpu,
            "Answers are made": self.postprocess_on_gpu,
        } | ({"JPEG files are decoded": self.decode_on_gpu} if decode else {})
        for what, start in starts.items():
            try:
                start()
            except UnsupportedError:  # That is the model's own way, and its report has the reason.
                continue
            except TrtforgeError as error:
                log.warning(f"{what} on the CPU, which is slower: {error}")

    def resize_on_gpu(self) -> "GpuImageEncoder":
        """From now on, have the GPU resize images."""
        with explained("the GPU cannot resize.", NEEDS_IMAGES):
            from trtforge.serve.gpu_images import GpuImageEncoder

            self.images = self.images or GpuImageEncoder(self.contexts, self.task, self.ports)
        return self.images

    def decode_on_gpu(self) -> None:
        """From now on, have the GPU resize images, and decode those that are JPEG files."""
        self.resize_on_gpu().start_decoding()

    def postprocess_on_gpu(self) -> None:
        """From now on, have the GPU make the answers."""
        with explained("the GPU cannot postprocess.", NEEDS_IMAGES):
            from trtforge.serve.gpu_answers import GpuAnswers

            self.postprocessing = GpuAnswers(self.contexts, self.task)

    def encode(self, item: Any, note: Note, on_cpu: bool = False) -> list[Window]:
        """An item's windows, in the engine's types. One that the GPU resizes has no arrays yet."""
        if self._takes_arrays:
            return [Window(self._sample(item))]
        if self.images and not on_cpu and (window := self.images.window(item, note)):
            return [window]
        item = np.asarray(item) if isinstance(item, GpuImage) else item
        return [
            Window(self._typed(each.arrays), each.about, paired=self._typed(each.paired))
            for each in self.task.encode(item, note)
        ]

    def kind(self, window: Window) -> Hashable:
        """What windows must share to be in one batch."""
        if not window.arrays:
            return window.about.input
        return tuple(
            (array.shape, array.tobytes() if self.ports[name].batch_axis is None else None)
            for name, array in window.feed.items()
        )

    def run(self, windows: Sequence[Window]) -> Sequence[Any]:
        """The outputs of one batch of a kind. None for a file that the GPU could not decode."""
        if not windows[0].arrays:
            return self._run_on_gpu(windows, self._launch_for_outputs)
        outputs = self.contexts.run(self._feed(windows))
        return self._rows(outputs, self.size_for(len(windows)))[: len(windows)]

    def run_items(
        self, windows: Sequence[Window], min_scores: Sequence[float | None]
    ) -> Sequence[Any]:
        """As `run`, for windows that are whole items, with the `min_score` of each one's caller.

        Where the GPU postprocesses, an `Answered` takes the place of a window's outputs.
        """
        if not (postprocessing := self.postprocessing):
            return self.run(windows)

        def launch(runner: Runner, before: Sequence[Step]) -> list[Answered] | None:
            found = postprocessing.run(runner, before, [each.about for each in windows], min_scores)
            return list(map(Answered, found)) if found else None

        return self._run_on_gpu(windows, launch)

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

    def _feed(self, windows: Sequence[Window]) -> Arrays:
        feeds = [window.feed for window in windows]
        ports = {name: self.ports[name] for name in feeds[0]}
        feed = join(ports, feeds, self.size_for(len(windows)))
        return self._interface.with_noise(feed, self._random)

    def _run_on_gpu(self, windows: Sequence[Window], launch: Launch) -> list[Any]:
        """Resizing, the engine and postprocessing are one CUDA graph."""
        size, decoded = self.size_for(len(windows)), [True] * len(windows)
        images = None if windows[0].arrays else self.images
        feed = {} if images else self._feed(windows)
        shapes = (
            images.shapes(windows[0], size) if images else {n: a.shape for n, a in feed.items()}
        )
        with self.contexts.runner(shapes) as runner:
            runner.bind(shapes)
            if images:
                before, decoded = images.steps(runner, windows)
            else:
                before = runner.upload_steps(feed)
            if not any(decoded):
                return [None] * len(windows)
            rows: Sequence[Any] | None = launch(runner, before)
            driver = self.contexts.program.driver
            outputs = {} if rows else driver.collect(runner)
        rows = rows or self._rows(driver.finish(outputs), size)
        return [row if is_decoded else None for row, is_decoded in zip(rows, decoded, strict=False)]

    @staticmethod
    def _launch_for_outputs(runner: Runner, before: Sequence[Step]) -> None:
        runner.launch_between(before, [])

    def _rows(self, found: Arrays, size: int) -> list[Arrays]:
        outputs = {name: found[name] for name in self._interface.outputs if name in found}
        rows = split(self._interface.outputs, outputs, size)
        if self._is_finite(outputs):
            return rows
        return [row if self._is_finite(row) else Faulty(row) for row in rows]

    def _typed(self, arrays: Arrays) -> Arrays:
        """A window of a two-tower model may have only some of the inputs, and so of the outputs."""
        return {n: port.typed(arrays[n]) for n, port in self.ports.items() if n in arrays}

    def _is_finite(self, outputs: Arrays) -> bool:
        return all(np.isfinite(outputs[name]).all() for name in self._read if name in outputs)

    def _sound(self, outputs: Arrays) -> Arrays:
        """Minus infinity masks a choice. Anything else would give an answer that means nothing."""
        floats = {
            n: a.astype("f") for n, a in outputs.items() if n in self._read and is_float(a.dtype)
        }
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
                feed[name] = _with_gaps_as_nan(feed[name])
                _check_finite(feed[name], port, name)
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


def _with_gaps_as_nan(array: Any) -> Any:
    """None, as JSON and databases give it, is a missing value."""
    if array.dtype != object or not any(value is None for value in array.flat):
        return array
    values = [np.nan if value is None else value for value in array.flat]
    return np.reshape(values, array.shape)


def _check_finite(array: Any, port: Input, name: str) -> None:
    """A comparison or a clip can turn NaN or infinity into an answer that looks sound."""
    if not is_float(array.dtype) or np.isfinite(array).all():
        return
    if not port.takes_missing and np.isnan(array).any():
        raise TrtforgeError(
            f'"{name}" has a missing value, and the data that the model was validated on had none.',
            "Fill it in. If the model fills gaps itself, add such samples to the data.",
        )
    if not port.takes_infinity and np.isinf(array).any():
        raise TrtforgeError(
            f'"{name}" has an infinite value, and the data that the model was validated on had '
            "none.",
            "Correct it. If the model takes such values, add such samples to the data.",
        )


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
