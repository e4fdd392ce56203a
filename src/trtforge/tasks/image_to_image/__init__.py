"""An image from an image, such as a larger or a cleaner one, judged by SSIM and PSNR."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import AfterValidator

from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.dense import DenseMetadata, DenseTask
from trtforge.tasks.image_to_image import scores
from trtforge.tasks.image_to_image.output_range import check_range
from trtforge.tasks.item import Item, Window
from trtforge.tasks.modalities.drawing import Difference, marked_pixels, shrunk
from trtforge.tasks.modalities.image_files import SUFFIXES, image_size, open_image
from trtforge.tasks.modalities.tiles import blended
from trtforge.tasks.readers.label_images import label_files, packed, unpacked
from trtforge.tasks.task import Answer, OutputOptions, Scale

SIDES = Range(min=16, opt=256, max=512)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""By the number of channels."""
WHITE = 255


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if not (np.isfinite(ends).all() and ends[0] < ends[1]):
        raise ValueError("give the value for black and then a greater one for white, as [-1, 1]")
    return ends


class ImageOptions(OutputOptions):
    """How the model's values become pixels."""

    output_range: Annotated[tuple[float, float], AfterValidator(_rising)] | None = None
    """The values for black and for white. With None, they are those of the model's input."""


class ImageMetadata(DenseMetadata):
    """Also the size of the model's output."""

    upscale: int = 1
    output_channels: int = 3
    output_range: tuple[float, float] | None = None
    """As the option, where the model's source or the output's type says it."""


class ImageToImage(DenseTask):
    """An answer is an array of uint8, as `[height, width, channels]`."""

    role, heads = "image", {"ForImageSuperResolution": ["reconstruction"]}
    head_metadata = {"output_range": (0, 1)}
    Options, Metadata = ImageOptions, ImageMetadata
    options: ImageOptions
    metadata: ImageMetadata
    scales = {"ssim": Scale(0.01), "psnr": Scale(0.2, is_fraction=False)}
    likely_settings = ("postprocess.output_range",)

    @classmethod
    def default_sides(cls, metadata: Mapping[str, Any]) -> dict[str, Range]:
        """The same for both."""
        return {"height": SIDES, "width": SIDES}

    @property
    def pixel_bytes(self) -> int:
        """An upscaler's answer is most of it."""
        return super().pixel_bytes + self.metadata.upscale**2 * self.metadata.output_channels

    def answer_size(self, about: Any) -> tuple[int, int]:
        """The image's, times the model's factor."""
        width, height = super().answer_size(about)
        return width * self.metadata.upscale, height * self.metadata.upscale

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The pixels, in RGB order."""
        tiles, size = list(map(self.tile, outputs, abouts)), self.answer_size(abouts[0])
        (black, white), channels = self._ends(), self.metadata.output_channels
        pixels = np.empty((*size[::-1], channels), np.uint8)
        is_bgr = channels == 3 and getattr(self.preprocessing.image, "channels", "") == "bgr"
        for rows, values in blended(tiles, size):
            levels = np.rint((values - black) * (WHITE / (white - black))).clip(0, WHITE)
            pixels[rows] = levels[..., ::-1] if is_bgr else levels
        return pixels

    def draw(self, image: Image.Image, answer: Any) -> Image.Image:
        """The answer itself."""
        return _as_image(answer)

    def read(self, data: TaskData) -> Iterator[Item]:
        """Images, and a folder with a target for each."""
        items = data.images()
        self._inspect(items, data)
        self.note_tiles(data)
        if not (data.labels and data.labelled):
            yield from items
            return
        files = label_files(items, data, SUFFIXES, "target")
        for item in (item for item in items if item.name in files):
            yield Item(**vars(item) | {"label": packed(self._target(files[item.name], item, data))})

    def tally(self, answer: Answer, label: Any) -> Any:
        """The image's SSIM and PSNR, its squared error, and that of the target's mean colour.

        The reference has no finite PSNR against its own answers, so only targets give one.
        """
        if not isinstance(label, str):
            return np.array([scores.ssim(answer, label)])
        target = unpacked(label)
        error, spread = scores.squared_error(answer, target), scores.variance(target)
        return np.array([scores.ssim(answer, target), scores.psnr(error), error, spread])

    def score(self, tallies: Any) -> dict[str, float]:
        """The means over the images."""
        return dict(zip(self.scales, tallies.mean(0).tolist(), strict=False))

    def skill(self, tallies: Any) -> float | None:
        """Against a model that fills each image with its target's mean colour."""
        *_, error, spread = tallies.mean(0)
        return 1 - np.sqrt(error / spread) if spread else None

    def written(self, label: Any) -> Any:
        """The target, in the form of an answer."""
        return unpacked(label)

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> Image.Image:
        """The answer."""
        return shrunk(_as_image(answers[0]).convert("RGB"))

    def show_difference(self, expected: Answer, actual: Answer, window: Window) -> Difference:
        """The reference's answer, with the pixels that moved by more than rounding does."""
        moved = (abs(actual.astype(np.int16) - expected) > 1).any(2)
        return marked_pixels(self.show([expected], [window]), moved)

    def _ends(self) -> tuple[Array, Array]:
        """The output's values for black and for white, for all channels or for each."""
        ends: Any = self.options.output_range or self.metadata.output_range
        if ends is None:
            settings = self.preprocessing.image
            assert settings
            mean, deviation = np.array(settings.mean), np.array(settings.std)
            ends = [(level * settings.scale - mean) / deviation for level in (0, WHITE)]
            if ends[0].size not in (1, self.metadata.output_channels):
                ends = 0, 1
        return np.asarray(ends[0], np.float32), np.asarray(ends[1], np.float32)

    def _inspect(self, items: Sequence[Item], data: TaskData) -> None:
        found = self.metadata
        outputs, frame = self.find_output(items[0], data, [*MODES], ["out"], mean=[0.0], std=[1.0])
        height, width, found.output_channels = self.pixels(outputs).shape
        found.upscale = max(1, width // frame.input[0])
        if [width, height] != [side * found.upscale for side in frame.input]:
            wide, tall = frame.input
            what = f"the output's sides are no whole multiple of the input's {wide} x {tall}"
            raise self.misfit(what, outputs)
        if self.preprocessing.channels == 1:
            data.note("The model takes one channel, so it is given each image in grey.")
        if self.output(self.role, outputs).dtype == np.uint8:
            found.output_range = 0, WHITE
        if not (self.options.output_range or found.output_range):
            surveyed = (self.tile(own, at).values for _, own, at in self.survey(items, data))
            check_range(surveyed, *self._ends(), data.note)

    def _target(self, file: Path, item: Item, data: TaskData) -> Array:
        """A target may be a little larger, where its sides were no multiples of the factor."""
        factor, size = self.metadata.upscale, image_size(file)
        width, height = (side * factor for side in image_size(item.value))
        if not (0 <= size[0] - width < factor and 0 <= size[1] - height < factor):
            raise TrtforgeError(
                f"{file} is {size[0]} x {size[1]}, and the model's answer for {item.name} is "
                f"{width} x {height}.",
                "Give it that size. `data` holds the model's inputs, and `labels` its targets.",
            )
        if size != (width, height):
            data.note(f"Targets were cut to multiples of {factor} pixels, at the right and bottom.")
        target = open_image(file, lambda said: data.note(said.replace("{}", "some targets")))
        pixels = np.asarray(target.convert(MODES[self.metadata.output_channels]))
        return np.atleast_3d(pixels[:height, :width])


def _as_image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
