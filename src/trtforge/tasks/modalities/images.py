"""A picture to a model's input, and places in that input back to places in the picture."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from trtforge.core.batching import Pixels
from trtforge.core.config.data import ImagePreprocess
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, Arrays, Shape
from trtforge.tasks.item import Note, Window

LONGEST_SHAPE = 64  # Width over height, or the reverse.
LETTERBOX_GREY = 114


class Frame(NamedTuple):
    """Where a picture lies in the model's input. Each pair is x, then y."""

    picture: tuple[int, int]
    input: tuple[int, int]
    size: tuple[int, int]
    corner: tuple[int, int]

    def in_picture(self, boxes: Array) -> Array:
        """Corners in the input's pixels, as corners in the picture's."""
        scale = np.tile(np.divide(self.picture, self.size), 2)
        return ((boxes - np.tile(self.corner, 2)) * scale).clip(0, np.tile(self.picture, 2))


class Pictures:
    """Turns images into a model's inputs."""

    def __init__(self, preprocessing: Preprocessing, processor_folder: Path) -> None:
        self.how, self._folder = preprocessing, processor_folder

    def window(self, picture: Image.Image, note: Note) -> Window:
        """A picture at the size that the model takes, with its frame."""
        frame = self.frame(picture.size, note)
        return Window(self.arrays(picture, *frame.input[::-1]), frame)

    def frame(self, size: tuple[int, int], note: Note) -> Frame:
        """Where an upright picture of this width and height will lie."""
        wanted = self.own_sides(size) or [span.opt for span in self.how.sizes]
        height, width = (
            min(max(side, span.min), span.max)
            for side, span in zip(wanted, self.how.sizes, strict=True)
        )
        if [height, width] != wanted:
            note("The image was stretched to fit `shapes`, unlike the processor's own size, in {}.")
        return _frame(size, (width, height), self.how)

    def own_sides(self, size: tuple[int, int]) -> list[int] | None:
        """The height and width at which it keeps its proportions, if the model wants that."""
        if (edges := self.how.edges) is None:
            return None
        sides = size[::-1]
        limits = zip((edges.shortest, edges.height, edges.width), (min(sides), *sides), strict=True)
        scale = min(limit / side for limit, side in limits if limit)
        # As transformers rounds them.
        exact = [round(n * scale) if n == min(sides) else int(n * scale + 1e-6) for n in sides]
        return [max(1, n // edges.multiple) * edges.multiple for n in exact]

    def arrays(self, picture: Image.Image, height: int, width: int) -> Arrays:
        """A picture as the model's one input."""
        how, mode = self.how, "L" if self.how.channels == 1 else "RGB"
        picture = picture if picture.mode == mode else picture.convert(mode)
        if how.image is None:
            array = self._processed(picture, height, width)
        else:
            array = _normalized(_resized(picture, height, width, how, how.image), how.image)
            array = (array if how.channels_last else array.transpose(2, 0, 1))[None]
        return {how.inputs[0]: array}

    def sides(self, shape: Shape) -> Shape:
        """The height and width in an input's shape."""
        return shape[1:3] if self.how.channels_last else shape[2:]

    def pixels(self, shape: Shape) -> Pixels:
        """How raw pixels map to the input, found from a black picture and a white one."""
        last, (height, width) = self.how.channels_last, self.sides(shape)
        middle = np.s_[0, height // 2, width // 2] if last else np.s_[0, :, height // 2, width // 2]
        black, white = (
            array[middle]
            for colour in ("black", "white")
            for array in self.arrays(
                Image.new("RGB", (width, height), colour), height, width
            ).values()
        )
        return Pixels(
            gain=((white - black) / 255).tolist(), offset=black.tolist(), channels_last=last
        )

    def seen(self, arrays: Arrays, frame: Frame | None, side: int) -> Image.Image:
        """Roughly the picture that an input was made from, with `side` as its longer side."""
        values, how = arrays[self.how.inputs[0]][0].astype(np.float32), self.how.image
        values = values if self.how.channels_last else values.transpose(1, 2, 0)
        if how:
            values = (values * np.array(how.std) + np.array(how.mean)) / how.scale
            values = values[..., ::-1] if how.channels == "bgr" else values
        else:
            values = (values - values.min()) / (np.ptp(values) or 1) * 255
        pixels = values.clip(0, 255).astype(np.uint8).repeat(3 // values.shape[2], 2)
        picture = Image.fromarray(pixels)
        if frame:
            (left, top), (wide, tall) = frame.corner, frame.size
            picture = picture.crop((left, top, left + wide, top + tall))
        size = frame.picture if frame else picture.size
        width, height = (max(1, round(n * side / max(size))) for n in size)
        return picture.resize((width, height))

    def _processed(self, picture: Image.Image, height: int, width: int) -> Array:
        if self.how.outputs:  # Its answers are places, so no part of it may be cropped away.
            fitted = picture.resize((width, height), Image.Resampling.BILINEAR)
        else:
            if dict(self._processor.size or {}).get("shortest_edge"):
                picture = _middle(picture)
            pixels = self._processor(picture, return_tensors="np")["pixel_values"]
            if pixels.shape[2:] == (height, width):
                return pixels
            fitted = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
        options = {"do_resize": False, "do_center_crop": False, "return_tensors": "np"}
        return self._processor(fitted, **options)["pixel_values"]

    @cached_property
    def _processor(self) -> Any:
        with explained("cannot load the model's processor.", "Run: pip install transformers"):
            from transformers import AutoImageProcessor

            return AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)


def _frame(picture: tuple[int, int], into: tuple[int, int], how: Preprocessing) -> Frame:
    image, (width, height) = how.image or ImagePreprocess(resize="stretch"), into
    wide, tall = int(width / image.crop_fraction), int(height / image.crop_fraction)
    if image.resize == "letterbox":
        scale = min(wide / picture[0], tall / picture[1])
        wide, tall = (max(1, round(side * scale)) for side in picture)
        return Frame(picture, into, (wide, tall), ((width - wide) // 2, (height - tall) // 2))
    if image.resize != "stretch":
        if picture[0] * tall >= picture[1] * wide:
            wide = tall * picture[0] // picture[1]
        else:
            tall = wide * picture[1] // picture[0]
    whole = int if how.crop_rounds_down else round
    corner = -whole((wide - width) / 2), -whole((tall - height) / 2)
    return Frame(picture, into, (wide, tall), corner)


def _middle(picture: Image.Image, longest: int = LONGEST_SHAPE) -> Image.Image:
    """Without the ends of a long strip, which would be resized only to be cropped away."""
    width, height = (min(side, longest * min(picture.size)) for side in picture.size)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height)) if left or top else picture


def _resized(
    picture: Image.Image, height: int, width: int, how: Preprocessing, image: ImagePreprocess
) -> Array:
    if image.resize not in ("stretch", "letterbox"):
        picture = _middle(picture, max(LONGEST_SHAPE, 2 * width // height, 2 * height // width))
    frame = _frame(picture.size, (width, height), how)
    resized = picture.resize(frame.size, Image.Resampling[image.interpolation.upper()])
    if frame.size != frame.input:
        canvas = Image.new(picture.mode, frame.input, (LETTERBOX_GREY,) * how.channels)
        canvas.paste(resized, frame.corner)
        resized = canvas
    return np.atleast_3d(np.asarray(resized))


def _normalized(pixels: Array, how: ImagePreprocess) -> Array:
    if not {len(how.mean), len(how.std)} <= {1, pixels.shape[2]}:
        raise TrtforgeError(f"preprocess: mean and std take one number, or {pixels.shape[2]}.")
    values = (pixels[..., ::-1] if how.channels == "bgr" else pixels).astype(np.float32)
    return (values * np.float32(how.scale) - np.array(how.mean, "f")) / np.array(how.std, "f")
