"""Boxes and masks drawn on a small image, for the report."""

import colorsys
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from trtforge.core.tensors import Array

SIDE = 280
GOLDEN = 0.618034  # Steps of this keep the hues of near class numbers apart.


def colour(number: int) -> tuple[int, ...]:
    """A class's own."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * GOLDEN % 1, 0.8, 1))


def tinted(image: Image.Image, classes: Array) -> Image.Image:
    """Under a mask of class numbers, which may have any size."""
    small = Image.fromarray(classes.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
    numbers, places = np.unique(np.asarray(small), return_inverse=True)
    palette = np.array([colour(number) for number in numbers.tolist()], np.uint8)
    return Image.blend(image, Image.fromarray(palette[places.reshape(small.size[::-1])]), 0.55)


def boxed(image: Image.Image, boxes: Iterable[tuple[Array, int, str]]) -> Image.Image:
    """With boxes, each given in the image's pixels with its class and a caption."""
    pen = ImageDraw.Draw(image)
    for box, number, caption in boxes:
        left, right = sorted(box[::2].tolist())
        top, bottom = sorted(box[1::2].tolist())
        pen.rectangle((left, top, right, bottom), outline=colour(number), width=2)
        pen.rectangle(pen.textbbox((left + 1, top), caption), fill=colour(number))
        pen.text((left + 1, top), caption, fill="black")
    return image
