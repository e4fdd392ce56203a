"""What the tasks share whose answer has values for each pixel of the whole image."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.image_files import SEGMENTED_PIXEL_BYTES, open_image
from trtforge.tasks.modalities.images import Frame, ImageEncoder
from trtforge.tasks.modalities.sampling import Interpolation
from trtforge.tasks.modalities.tiles import Tile, cut_out, tile_frames
from trtforge.tasks.task import OutputOptions, Task, TaskMetadata, Used

SURVEYED = 8
"""How many items run through the model to decide how its output is read."""


class Resizing(BaseModel):
    """How a model's own processor resizes an image, with its proportions nearly kept."""

    near: tuple[int, int] | None = None
    """One side gets this width or this height, whichever takes less scaling.

    With None the image keeps its size, but that each side shrinks to a multiple.
    """

    def size(self, image: tuple[int, int], multiple: int) -> tuple[int, int]:
        """The width and height that an image gets."""
        steps = [side // multiple for side in image]
        if self.near:
            across, down = (wanted / side for wanted, side in zip(self.near, image, strict=True))
            scale = across if abs(1 - across) < abs(1 - down) else down
            steps = [round(scale * side / multiple) for side in image]
        return max(1, steps[0]) * multiple, max(1, steps[1]) * multiple


class DenseMetadata(TaskMetadata):
    """The sizes at which images run, and how the output is laid out."""

    multiple: int = 1
    """An input's sides must be multiples of this."""
    always_pads: bool = False
    """Whether the model's processor pads a side that is such a multiple already."""
    resizing: Resizing | None = None
    stretches: bool = False
    """Whether the model's processor stretches every image to one size."""
    interpolation: Interpolation = "bicubic"
    """How an output is resized to its image."""
    output_channels_last: bool = False


class DenseTask(Task):
    """An image runs at its own size, or at its processor's, and in tiles if that is too large."""

    takes, has_label_files, pads_images = "image", True, True
    Options, Metadata = OutputOptions, DenseMetadata
    metadata: DenseMetadata
    decides, decides_classes = "", False
    role: str
    """What its output holds."""

    @classmethod
    def class_names(cls, labels: Sequence[str]) -> list[list[str]]:
        """It has no classes."""
        return []

    @property
    def pixel_bytes(self) -> int:
        """The memory that each pixel of an image takes, with its part of the answer."""
        return SEGMENTED_PIXEL_BYTES

    def encode(self, item: Any, note: Note) -> list[Window]:
        """An image's tiles, of which most images have one. `preprocess.resize` gives it whole."""
        image, record = open_image(item, note, self.pixel_bytes), self.preprocessing
        if record.image and record.image.resize:
            return [ImageEncoder(record, self.folder).window(image, note)]
        frames = self._tile_frames(image.size)
        ((name, whole),) = self._stretching.arrays(image, *frames[0].size[::-1]).items()
        tiles = cut_out(whole[0] if record.channels_last else whole[0].transpose(1, 2, 0), frames)
        return [
            Window({name: (tile if record.channels_last else tile.transpose(2, 0, 1))[None]}, frame)
            for tile, frame in zip(tiles, frames, strict=True)
        ]

    def whole_frame(self, size: tuple[int, int], note: Note) -> Frame | None:
        """None for an image that is padded, or cut into tiles."""
        if (settings := self.preprocessing.image) and settings.resize:
            return super().whole_frame(size, note)
        first, *others = self._tile_frames(size)
        return None if others or first.size != first.input else first

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Not the padding."""
        ours, theirs = (
            self.tile(side, about).values.transpose(2, 0, 1)[None] for side in (actual, expected)
        )
        return {self.preprocessing.outputs[self.role]: (ours, theirs)}

    def answer_size(self, about: Any) -> tuple[int, int]:
        """The width and height of the answer that a window is part of."""
        width, height = Frame(*about).image
        return width, height

    def tile(self, outputs: Arrays, about: Any) -> Tile:
        """A window's output, with its place in the answer."""
        frame = Frame(*about)._replace(image=self.answer_size(about))
        return Tile(self.pixels(outputs), frame, self.metadata.interpolation)

    def pixels(self, outputs: Arrays) -> Array:
        """A window's output, as floats `[height, width, channels]`."""
        array = self.output(self.role, outputs).astype(np.float32, copy=False)[0]
        if array.ndim == 2:
            return array[..., None]
        return array if self.metadata.output_channels_last else array.transpose(1, 2, 0)

    def survey(self, items: Sequence[Item], data: TaskData) -> Iterator[tuple[Item, Arrays, Frame]]:
        """A few items, each with the outputs and the frame of its first window."""
        for item in data.surveyed(items)[:SURVEYED]:
            yield item, data.run(item.value), self.encode(item.value, lambda _: None)[0].about

    def find_output(
        self,
        first: Item,
        data: TaskData,
        channels: Sequence[int],
        words: Sequence[str],
        **guess: Any,
    ) -> tuple[Arrays, Frame]:
        """Settle the preprocessing, which `guess` completes, and the output's name and layout.

        `channels` are how many the output may have, and `words` what its name is likely to hold.
        Returns the outputs and the frame of the item's first window.
        """
        data.guess_preprocess(resize="stretch" if self.metadata.stretches else None, **guess)
        if (own := self.preprocessing.image) and (own.resize == "crop" or own.crop_fraction != 1):
            raise TrtforgeError(
                f"`preprocess` crops, and the task {self.preprocessing.task} answers for all of "
                "an image.",
                "Remove `resize` and `crop_fraction`, or set `resize: stretch` or `letterbox`.",
            )

        def fits(array: Array) -> bool:
            ends = (array.shape[1], array.shape[3]) if array.ndim == 4 else (1,)
            is_image = array.ndim in (3, 4) and np.squeeze(array).ndim > 1
            return is_image and not {*ends}.isdisjoint(channels)

        _, outputs, frame = next(self.survey([first], data))
        array = self.find(self.role, outputs, fits, words)
        self.metadata.output_channels_last = array.ndim == 4 and array.shape[1] not in channels
        return outputs, frame

    def note_tiles(self, data: TaskData, advice: str = "") -> None:
        """Say what becomes of an image that is larger than the engine takes."""
        if not (self.preprocessing.image and self.preprocessing.image.resize):
            height, width = (span.max for span in self.preprocessing.sizes)
            said = f"An input that is larger than {width} x {height} runs in overlapping tiles."
            data.note(f"{said} {advice}".strip())

    def _tile_frames(self, image: tuple[int, int]) -> list[Frame]:
        known, spans = self.metadata, self.preprocessing.sizes[::-1]
        size = known.resizing.size(image, known.multiple) if known.resizing else image
        return tile_frames(image, size, spans, known.multiple, known.always_pads)

    @property
    def _stretching(self) -> ImageEncoder:
        record = self.preprocessing
        assert record.image
        stretched = record.image.model_copy(update={"resize": "stretch"})
        return ImageEncoder(record.model_copy(update={"image": stretched}), self.folder)
