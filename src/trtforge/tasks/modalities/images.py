"""An image to a model's input, and positions in that input back to positions in the image."""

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
from trtforge.tasks import task_class
from trtforge.tasks.item import Note, Window
from trtforge.tasks.modalities.linear_resize import resize_linear

FILTER_REACH = 3  # In pixels, for Lanczos, which is the widest.
LONGEST_SHAPE = 64  # Width over height, or the reverse.


class Frame(NamedTuple):
    """Where an image lies in the model's input. Each pair is x, then y."""

    image: tuple[int, int]
    input: tuple[int, int]
    size: tuple[int, int]
    corner: tuple[int, int]

    def in_image(self, boxes: Array) -> Array:
        """Corners in the input's pixels, as corners in the image's."""
        return self.points_in_image(boxes.reshape(-1, 2)).clip(0, self.image).reshape(boxes.shape)

    def points_in_image(self, points: Array) -> Array:
        """The same for points, `[..., 2]`, which may then lie outside the image."""
        return (points - self.corner) * np.divide(self.image, self.size)


class ImageEncoder:
    """Turns images into a model's inputs."""

    def __init__(self, preprocessing: Preprocessing, processor_folder: Path) -> None:
        self.preprocessing, self._folder = preprocessing, processor_folder

    def window(self, image: Image.Image, note: Note) -> Window:
        """An image at the size that the model takes, with its frame."""
        frame = self.frame(image.size, note)
        return Window(self.arrays(image, *frame.input[::-1]), frame)

    def frame(self, size: tuple[int, int], note: Note) -> Frame:
        """Where an upright image of this width and height will lie."""
        wanted = self.own_sides(size) or [span.opt for span in self.preprocessing.sizes]
        height, width = (
            min(max(side, span.min), span.max)
            for side, span in zip(wanted, self.preprocessing.sizes, strict=True)
        )
        if [height, width] != wanted:
            note("The image was stretched to fit `shapes`, unlike the processor's own size, in {}.")
        return _frame(size, (width, height), self.preprocessing)

    def own_sides(self, size: tuple[int, int]) -> list[int] | None:
        """The height and width at which it keeps its proportions, if the model wants that."""
        if stride := self.preprocessing.stride:
            fitted = zip(
                _at_largest(size, self.preprocessing)[::-1], self.preprocessing.sizes, strict=True
            )
            return [min(max(-(-n // stride) * stride, span.min), span.max) for n, span in fitted]
        if (edges := self.preprocessing.edges) is None:
            return None
        sides = size[::-1]
        limits = zip((edges.shortest, edges.height, edges.width), (min(sides), *sides), strict=True)
        scale = min(limit / side for limit, side in limits if limit)
        # As transformers rounds them.
        exact = [round(n * scale) if n == min(sides) else int(n * scale + 1e-6) for n in sides]
        return [max(1, n // edges.multiple) * edges.multiple for n in exact]

    def arrays(self, image: Image.Image, height: int, width: int) -> Arrays:
        """An image as the model's one input."""
        preprocessing, mode = self.preprocessing, "L" if self.preprocessing.channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        if preprocessing.image is None:
            array = self._processed(image, height, width)
        else:
            array = _normalized(
                _resized(image, height, width, preprocessing, preprocessing.image),
                preprocessing.image,
            )
            array = (array if preprocessing.channels_last else array.transpose(2, 0, 1))[None]
        return {preprocessing.inputs[0]: array}

    def sides(self, shape: Shape) -> Shape:
        """The height and width in an input's shape."""
        return shape[1:3] if self.preprocessing.channels_last else shape[2:]

    def pixels(self, shape: Shape) -> Pixels:
        """How raw pixels map to the input, found from a black image and a white one."""
        last, (height, width) = self.preprocessing.channels_last, self.sides(shape)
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
        """Roughly the image that an input was made from, with `side` as its longer side."""
        settings = self.preprocessing.image
        values = arrays[self.preprocessing.inputs[0]][0].astype(np.float32)
        values = values if self.preprocessing.channels_last else values.transpose(1, 2, 0)
        if settings:
            values = (values * np.array(settings.std) + np.array(settings.mean)) / settings.scale
            values = values[..., ::-1] if settings.channels == "bgr" else values
        else:
            values = (values - values.min()) / (np.ptp(values) or 1) * 255
        pixels = values.clip(0, 255).astype(np.uint8).repeat(3 // values.shape[2], 2)
        image = Image.fromarray(pixels)
        if frame:
            (left, top), (wide, tall) = frame.corner, frame.size
            image = image.crop((left, top, left + wide, top + tall))
        size = frame.image if frame else image.size
        width, height = (max(1, round(n * side / max(size))) for n in size)
        return image.resize((width, height))

    def _processed(self, image: Image.Image, height: int, width: int) -> Array:
        if task_class(self.preprocessing.task).takes:  # Its answers are positions: no cropping.
            fitted = image.resize((width, height), Image.Resampling.BILINEAR)
        else:
            if dict(self._processor.size or {}).get("shortest_edge"):
                image = _middle(image)
            pixels = self._processor(image, return_tensors="np")["pixel_values"]
            if pixels.shape[2:] == (height, width):
                return pixels
            fitted = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        options = {"do_resize": False, "do_center_crop": False, "return_tensors": "np"}
        return self._processor(fitted, **options)["pixel_values"]

    @cached_property
    def _processor(self) -> Any:
        with explained("cannot load the model's processor.", "Run: pip install transformers"):
            from transformers import AutoImageProcessor

            return AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)


def _frame(image: tuple[int, int], into: tuple[int, int], preprocessing: Preprocessing) -> Frame:
    settings, (width, height) = preprocessing.image or ImagePreprocess(resize="stretch"), into
    wide, tall = int(width / settings.crop_fraction), int(height / settings.crop_fraction)
    if settings.resize == "letterbox":
        own = _at_largest(image, preprocessing) if preprocessing.stride else None
        is_own = own and own[0] <= width and own[1] <= height
        wide, tall = own if own and is_own else _within(image, (wide, tall))
    elif settings.resize != "stretch":
        if image[0] * tall >= image[1] * wide:
            wide = tall * image[0] // image[1]
        else:
            tall = wide * image[1] // image[0]
    whole = int if preprocessing.crop_rounds_down else round
    left, top = (
        -whole((side - room) / 2) if side > room else (room - side) // 2
        for side, room in ((wide, width), (tall, height))
    )
    return Frame(image, into, (wide, tall), (left, top))


def _within(image: tuple[int, int], room: tuple[int, int]) -> tuple[int, int]:
    """The largest width and height in the image's proportions that fit a room."""
    scale = min(room[0] / image[0], room[1] / image[1])
    return max(1, round(image[0] * scale)), max(1, round(image[1] * scale))


def _at_largest(image: tuple[int, int], preprocessing: Preprocessing) -> tuple[int, int]:
    height, width = (span.max for span in preprocessing.sizes)
    return _within(image, (width, height))


def _middle(image: Image.Image) -> Image.Image:
    """Without the ends of a long strip, which would be resized only to be cropped away."""
    width, height = (min(side, LONGEST_SHAPE * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height)) if left or top else image


def _resized(
    image: Image.Image,
    height: int,
    width: int,
    preprocessing: Preprocessing,
    settings: ImagePreprocess,
) -> Array:
    if len(settings.fill) not in (1, preprocessing.channels):
        raise TrtforgeError(f"preprocess: fill takes one number, or {preprocessing.channels}.")
    frame = _frame(image.size, (width, height), preprocessing)
    method = Image.Resampling[settings.interpolation.upper()]
    is_cropped = settings.resize != "letterbox" and frame.size != frame.input
    if is_cropped and max(frame.size) > LONGEST_SHAPE * min(frame.size):
        resized, frame = _visible(image, frame, method)  # A strip's ends would be cropped away.
    elif settings.antialias:
        resized = image.resize(frame.size, method)
    else:
        pixels = resize_linear(np.atleast_3d(np.asarray(image)), frame.size)
        resized = Image.fromarray(pixels if image.mode == "RGB" else pixels[..., 0])
    if frame.size != frame.input:
        colour = np.broadcast_to(settings.fill, preprocessing.channels)
        canvas = Image.new(image.mode, frame.input, tuple(colour.tolist()))
        canvas.paste(resized, frame.corner)
        resized = canvas
    return np.atleast_3d(np.asarray(resized))


def _visible(
    image: Image.Image, frame: Frame, method: Image.Resampling
) -> tuple[Image.Image, Frame]:
    """The part of the resized image that lies in the input, and that part's frame."""
    start = np.maximum(0, np.negative(frame.corner))
    stop = np.minimum(frame.size, np.subtract(frame.input, frame.corner))
    scale = np.divide(frame.image, frame.size)
    # Pillow orders its two passes by an image's proportions, so the far ends are cut off first.
    margin = FILTER_REACH * np.maximum(scale, 1) + 1
    low = np.maximum(0, start * scale - margin).astype(int)
    high = np.minimum(frame.image, stop * scale + margin).astype(int)
    box = np.minimum(np.array([start, stop]) * scale, high) - low
    size, corner = (tuple(each.tolist()) for each in (stop - start, start + frame.corner))
    near = image.crop((*low.tolist(), *high.tolist()))
    return near.resize(size, method, tuple(box.ravel())), frame._replace(size=size, corner=corner)


def _normalized(pixels: Array, settings: ImagePreprocess) -> Array:
    if not {len(settings.mean), len(settings.std)} <= {1, pixels.shape[2]}:
        raise TrtforgeError(f"preprocess: mean and std take one number, or {pixels.shape[2]}.")
    values = (pixels[..., ::-1] if settings.channels == "bgr" else pixels).astype(np.float32)
    mean, deviation = np.array(settings.mean, "f"), np.array(settings.std, "f")
    return (values * np.float32(settings.scale) - mean) / deviation
