"""Images resized on the GPU, straight into an engine's input."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtforge.core.batching import Input
from trtforge.core.errors import TrtforgeError, UnsupportedError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, Shape
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.gpu import cuda, pixels
from trtforge.runtime.gpu.nvjpeg import Jpeg, JpegDecoder
from trtforge.runtime.gpu.pixels import GpuImage
from trtforge.runtime.gpu.resize import (
    NO_ANTIALIAS,
    REACH,
    DeviceImage,
    Resizer,
    Style,
    load_kernels,
)
from trtforge.runtime.gpu.workspace import host_view
from trtforge.runtime.tensorrt.runner import Buffer, Runner
from trtforge.serve.jpeg_files import MOST_PIXELS, plain_jpeg
from trtforge.tasks.item import Note, Window
from trtforge.tasks.modalities.image_files import SEGMENTED_PIXEL_BYTES, open_image
from trtforge.tasks.modalities.images import LONGEST_SHAPE, Frame, ImageEncoder
from trtforge.tasks.task import Task

AT_ONCE_BYTES = 2**28  # Of decoded pixels, in each context.
KNOWN_SIZES = 1024
LEVELS = 256
NO_IMAGE = DeviceImage(0, (1, 1), 1, (1, 1), (-1, -1), range(0))  # It reads and writes nothing.
Source = Jpeg | GpuImage | np.ndarray


@dataclass
class GpuWindow(Window):
    """An image that the GPU has still to resize, and perhaps to decode."""

    source: Any = None


def style_of(preprocessing: Preprocessing, port: Input) -> Style:
    """The values come from the CPU's own preprocessing, run on every level of grey."""
    settings = preprocessing.image
    if not settings or preprocessing.channels != 3 or settings.interpolation not in REACH:
        raise UnsupportedError(
            "The GPU prepares only colour images, resized by bilinear, bicubic or lanczos, "
            "with no processor of transformers."
        )
    if len(set(settings.fill)) > 1:
        raise UnsupportedError("The GPU fills an image's bars only with grey.")
    if np.dtype(port.dtype).itemsize > 4 or port.batch_axis != 0:
        raise UnsupportedError(f"The GPU cannot prepare this input of {port.dtype}.")
    as_it_is = settings.model_copy(update={"resize": "stretch", "crop_fraction": 1})
    levels = Image.fromarray(np.arange(LEVELS, dtype=np.uint8)[None])
    encoder = ImageEncoder(preprocessing.model_copy(update={"image": as_it_is}), Path())
    (values,) = encoder.arrays(levels, 1, LEVELS).values()
    values = port.typed(values)[0]
    values = values[0].T if preprocessing.channels_last else values[:, 0]
    return Style(
        settings.interpolation if settings.antialias else NO_ANTIALIAS,
        values,
        preprocessing.channels_last,
        settings.channels == "bgr",
        settings.fill[0],
    )


class GpuImageEncoder:
    """Resizes images into an engine's input: JPEG files, pixels on the host, and GPU tensors."""

    def __init__(self, contexts: ContextPool, task: Task, ports: Mapping[str, Input]) -> None:
        if not contexts.has_runners or contexts.interface.draws_noise:
            raise UnsupportedError("The GPU prepares images only for a model that has one engine.")
        if not task.resizes_whole_image:
            raise UnsupportedError("This task prepares its images on the CPU.")
        self._contexts, self._name = contexts, task.preprocessing.inputs[0]
        self._framed = functools.lru_cache(KNOWN_SIZES)(functools.partial(_framed, task))
        self._style = style_of(task.preprocessing, ports[self._name])
        self.level = float(np.ptp(self._style.values.astype(np.float32), axis=1).max()) / LEVELS
        """How far the input moves for one level of a pixel."""
        self._kernels = load_kernels(contexts.device or 0)
        self._tools: dict[Runner, Tools] = {}
        self.decodes_jpeg = False

    def start_decoding(self) -> None:
        """From now on, decode plain JPEG files on the GPU too."""
        with self._contexts.runner({}) as runner:  # Whatever is missing shows now.
            _ = self._tools_of(runner).decoder
        self.decodes_jpeg = True

    def window(self, item: Any, note: Note) -> GpuWindow | None:
        """None for an item that is left to the CPU."""
        notes: list[str] = []
        source: Source | None
        if isinstance(item, GpuImage):
            source = item if item.device == self._contexts.device else np.asarray(item)
        else:
            source = (self.decodes_jpeg and plain_jpeg(item)) or _host_pixels(item, notes.append)
        if source is None:
            return None
        size, orientation = _stored(source)
        # The CPU resizes only the middle of a strip.
        if max(size) > LONGEST_SHAPE * min(size) or size[0] * size[1] > MOST_PIXELS:
            return None
        frame, about_frame = self._framed(size[::-1] if orientation > 4 else size)
        if frame is None:
            return None
        for said in (*notes, *about_frame):
            note(said)
        return GpuWindow({}, frame, source)

    def shapes(self, window: Window, size: int) -> dict[str, Shape]:
        """Those of a batch of `size` windows like this one."""
        width, height = window.about.input
        sides = (height, width, 3) if self._style.channels_last else (3, height, width)
        return {self._name: (size, *sides)}

    def steps(self, runner: Runner, windows: Sequence[Any]) -> tuple[list[cuda.Step], list[bool]]:
        """The steps that fill a bound runner's input, and which of the images could be decoded."""
        tools, target = self._tools_of(runner), runner.inputs[self._name]
        size, decoded, steps = target.shape[0], list[bool](), list[cuda.Step]()
        for start, stop in _groups([window.source for window in windows]):
            if start:  # The last group's pixels are about to be overwritten.
                runner.stream.replay(steps)
                runner.stream.wait()
            addresses = tools.place([window.source for window in windows[start:stop]])
            decoded += [address is not None for address in addresses]
            rows = range(start, size if stop == len(windows) else stop)
            images = _placed(windows[start:stop], addresses, rows)
            with runner.stream.deferred() as steps:
                # Every batch has as many records, so that one CUDA graph serves them all.
                tools.resizer.fill(images + [NO_IMAGE] * (size - len(images)), target)
        return steps, decoded

    def prepare(self, windows: Sequence[Any], size: int, fetch: bool = False) -> Array | None:
        """Decode and resize with no engine, to be timed or checked. `fetch` gives the input."""
        with self._contexts.runner(shapes := self.shapes(windows[0], size)) as runner:
            runner.bind(shapes)
            runner.stream.replay(self.steps(runner, windows)[0])
            buffer = runner.inputs[self._name]
            runner.stream.copy(buffer.host.address, buffer.device.address, buffer.size * fetch)
            runner.stream.wait()
            return host_view(buffer).copy() if fetch else None

    def _tools_of(self, runner: Runner) -> "Tools":
        if runner not in self._tools:
            resizer = Resizer(self._kernels, self._style, runner.stream)
            runner.stream.wait()
            self._tools[runner] = Tools(runner.stream, resizer)
        return self._tools[runner]


class Tools:
    """What one execution context needs to bring images to the GPU and resize them."""

    def __init__(self, stream: cuda.Stream, resizer: Resizer) -> None:
        self.resizer, self._stream, self._staged = resizer, stream, Buffer(np.dtype("u1"))

    @functools.cached_property
    def decoder(self) -> JpegDecoder:
        """Made when it is first needed."""
        return JpegDecoder(self._stream)

    def place(self, sources: Sequence[Source]) -> list[int | None]:
        """Where each image's pixels are on the GPU until the next call. None for a bad file."""
        files = [each for each in sources if isinstance(each, Jpeg)]
        decoded = iter(self.decoder.decode(files) if files else ())
        uploaded = iter(self._upload([each for each in sources if isinstance(each, np.ndarray)]))
        for device in {each.device for each in sources if isinstance(each, GpuImage)}:
            pixels.intake(device).wait()
        return [
            each.address
            if isinstance(each, GpuImage)
            else next(decoded if isinstance(each, Jpeg) else uploaded)
            for each in sources
        ]

    def _upload(self, arrays: Sequence[Array]) -> list[int]:
        if not arrays:
            return []
        staged, starts = self._staged, [0, *accumulate(array.size for array in arrays)]
        if starts[-1] > staged.host.bytes.size:
            staged.reserve(1 << starts[-1].bit_length())
        for array, start in zip(arrays, starts, strict=False):
            np.copyto(staged.host.bytes[start : start + array.size].reshape(array.shape), array)
        self._stream.copy(staged.device.address, staged.host.address, starts[-1])
        return [staged.device.address + start for start in starts[:-1]]


def _host_pixels(item: Any, note: Note) -> Array | None:
    """Upright RGB pixels. None for an item whose fault the task has to name."""
    is_rgb = isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] == (3,)
    if is_rgb and item.size:
        return item
    try:
        image = open_image(item, note, SEGMENTED_PIXEL_BYTES)
    except TrtforgeError:
        return None
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _stored(source: Source) -> tuple[tuple[int, int], int]:
    """The width and height of the pixels as they lie in memory, and their EXIF orientation."""
    if isinstance(source, Jpeg):
        return (source.width, source.height), source.orientation
    return (source.shape[1], source.shape[0]), 1


def _placed(
    windows: Sequence[Any], addresses: Sequence[int | None], rows: range
) -> list[DeviceImage]:
    """Each image also fills the rows up to the next: those of padding and of bad files."""
    images, stop = [], rows.stop
    for row, window, address in reversed(list(zip(rows, windows, addresses, strict=False))):
        if address is not None:
            frame, stored = window.about, _stored(window.source)
            images.append(DeviceImage(address, *stored, frame.size, frame.corner, range(row, stop)))
            stop = row
    return images


def _framed(task: Task, size: tuple[int, int]) -> tuple[Frame | None, list[str]]:
    notes: list[str] = []
    return task.whole_frame(size, notes.append), notes


def _groups(sources: Sequence[Source]) -> Iterator[tuple[int, int]]:
    """From and to, for images that are brought to the GPU at once."""
    start = held = 0
    for at, source in enumerate(sources):
        (width, height), _ = _stored(source)
        if held and held + 3 * width * height >= AT_ONCE_BYTES:
            yield start, at
            start, held = at, 0
        held += 3 * width * height
    yield start, len(sources)
