"""JPEG files straight into an engine's input, with no pixel on the host."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtforge.core.batching import Input
from trtforge.core.errors import UnsupportedError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Arrays
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.gpu.nvjpeg import Jpeg, JpegDecoder
from trtforge.runtime.gpu.resize import (
    NO_ANTIALIAS,
    REACH,
    DeviceImage,
    Resizer,
    Style,
    load_kernels,
)
from trtforge.runtime.tensorrt.runner import Runner
from trtforge.serve.jpeg_files import plain_jpeg
from trtforge.tasks.item import Note, Window
from trtforge.tasks.modalities.images import LONGEST_SHAPE, Frame, ImageEncoder
from trtforge.tasks.task import Task

AT_ONCE_BYTES = 2**28  # Of decoded pixels, in each context.
DECODER_CONTEXTS = 3  # Two keep the decoder busy while one computes. A fourth adds nothing.
KNOWN_SIZES = 1024
LEVELS = 256


@dataclass
class JpegWindow(Window):
    """An image that the GPU has still to decode."""

    file: Any = None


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
    """Decodes and resizes JPEG files into an engine's input."""

    def __init__(self, contexts: ContextPool, task: Task, ports: Mapping[str, Input]) -> None:
        if not contexts.has_runners or contexts.interface.draws_noise:
            raise UnsupportedError("The GPU decodes only for a model that is one engine.")
        if not task.resizes_whole_image:
            raise UnsupportedError("This task prepares its images on the CPU.")
        self._contexts, self._name = contexts, task.preprocessing.inputs[0]
        images = ImageEncoder(task.preprocessing, task.folder)
        self._framed = functools.lru_cache(KNOWN_SIZES)(functools.partial(_framed, images))
        self._style = style_of(task.preprocessing, ports[self._name])
        self._kernels = load_kernels(contexts.device or 0)
        self._tools: dict[Runner, tuple[JpegDecoder, Resizer]] = {}
        with contexts.runner({}) as runner:  # Whatever is missing shows now.
            has_hardware = self._tools_of(runner)[0].has_hardware
        self.width = min(DECODER_CONTEXTS, contexts.width) if has_hardware else contexts.width

    def window(self, item: Any, note: Note) -> JpegWindow | None:
        """None for an item that is left to the CPU."""
        if (file := plain_jpeg(item)) is None:
            return None
        size = (file.height, file.width) if file.orientation > 4 else (file.width, file.height)
        if max(size) > LONGEST_SHAPE * min(size):  # The CPU resizes only the middle of a strip.
            return None
        frame, notes = self._framed(size)
        for said in notes:
            note(said)
        return JpegWindow({}, frame, file)

    def run(
        self, windows: Sequence[Any], size: int, engine: bool = True
    ) -> tuple[Arrays, list[bool]]:
        """The outputs of a batch of `size`, and which of its files were decoded.

        Without `engine` it only decodes and resizes, so that those can be timed alone.
        """
        width, height = windows[0].about.input
        sides = (height, width, 3) if self._style.channels_last else (3, height, width)
        shapes, decoded = {self._name: (size, *sides)}, list[bool]()
        with self._contexts.runner(shapes) as runner:
            runner.bind(shapes)
            for start, stop in _groups([window.file for window in windows]):
                if start:  # The last group's pixels are about to be overwritten.
                    runner.stream.wait()
                ends = size if stop == len(windows) else stop
                decoded += self._fill(runner, windows[start:stop], start, ends)
            if not (engine and any(decoded)):
                runner.stream.wait()
                return {}, decoded
            runner.launch(transfers=False)
            return runner.fetch(), decoded

    def _fill(self, runner: Runner, windows: Sequence[Any], start: int, stop: int) -> list[bool]:
        """Each image also fills the rows up to the next: those of padding and of bad files."""
        decoder, resizer = self._tools_of(runner)
        addresses, images = decoder.decode([window.file for window in windows]), []
        for row in reversed(range(len(windows))):
            if (address := addresses[row]) is not None:
                file, frame = windows[row].file, windows[row].about
                stored, rows = (file.width, file.height), range(start + row, stop)
                images.append(
                    DeviceImage(address, stored, file.orientation, frame.size, frame.corner, rows)
                )
                stop = rows.start
        if images:
            resizer.fill(images, runner.inputs[self._name])
        return [address is not None for address in addresses]

    def _tools_of(self, runner: Runner) -> tuple[JpegDecoder, Resizer]:
        if runner not in self._tools:
            resizer = Resizer(self._kernels, self._style, runner.stream)
            self._tools[runner] = JpegDecoder(runner.stream), resizer
        return self._tools[runner]


def _framed(images: ImageEncoder, size: tuple[int, int]) -> tuple[Frame, list[str]]:
    notes: list[str] = []
    return images.frame(size, notes.append), notes


def _groups(files: Sequence[Jpeg]) -> Iterator[tuple[int, int]]:
    """From and to, for files that are decoded at once."""
    start = held = 0
    for at, file in enumerate(files):
        if held and held + file.decoded_bytes >= AT_ONCE_BYTES:
            yield start, at
            start, held = at, 0
        held += file.decoded_bytes
    yield start, len(files)
