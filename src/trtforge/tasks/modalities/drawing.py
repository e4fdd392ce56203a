"""Boxes, masks and captions drawn on an image, for the report and for `trtforge predict`."""

import colorsys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

from trtforge.core.tensors import Array

SIDE = 640
CAPTION_SIZE = 18
NARROWEST_CAPTION = 320
GOLDEN = 0.618034  # Steps of this keep the hues of near class numbers apart.
CHANGE_COLOURS = {
    "lost": "#ff5a4f", "new": "#38b6ff", "moved": "#ffd21f", "relabelled": "#d88bff",
    "pixels": "#ff2fb0", "same": "#ffffff",
}  # fmt: skip


@dataclass
class Difference:
    """One image that shows how an engine's answer differs from the reference's."""

    image: Image.Image
    counts: dict[str, int] = field(default_factory=dict)
    """How many things changed in each way. The keys are those of `CHANGE_COLOURS`."""
    total: int = 0
    """How many things were compared."""


def colour(number: int) -> tuple[int, ...]:
    """A class's own."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * GOLDEN % 1, 0.8, 1))


def pen_scale(image: Image.Image) -> float:
    """How much thicker lines and letters are on this image than on one of the report's."""
    return max(0.5, max(image.size) / SIDE)


def tinted(image: Image.Image, classes: Array) -> Image.Image:
    """Under a mask of class numbers, which may have any size."""
    small = Image.fromarray(classes.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
    numbers, places = np.unique(np.asarray(small), return_inverse=True)
    palette = np.array([colour(number) for number in numbers.tolist()], np.uint8)
    return Image.blend(image, Image.fromarray(palette[places.reshape(small.size[::-1])]), 0.55)


def heat_map(values: Array) -> Image.Image:
    """Values in colours, from dark for the least to bright for the greatest."""
    levels = (values - values.min()) / (np.ptp(values) or 1) * 255
    return ImageOps.colorize(
        Image.fromarray(levels.astype(np.uint8)), "#10062e", "#fcf6b0", "#cc3f55"
    )


def shrunk(image: Image.Image) -> Image.Image:
    """The image, no larger than the report shows it."""
    (small := image.copy()).thumbnail((SIDE, SIDE))
    return small


def draw_box(
    image: Image.Image, box: Array, ink: str | tuple[int, ...], caption: str = "", width: int = 4
) -> None:
    """Draw one box, with its caption above it where there is room."""
    pen, scale = ImageDraw.Draw(image), pen_scale(image)
    left, right = sorted(box[::2].tolist())
    top, bottom = sorted(box[1::2].tolist())
    pen.rectangle((left, top, right, bottom), outline=ink, width=max(1, round(width * scale)))
    if caption:
        font = ImageFont.load_default(CAPTION_SIZE * scale)
        wide, tall = font.getlength(caption) + 6, CAPTION_SIZE * scale + 4
        x, y = max(0, min(left, image.width - wide)), max(0, top - tall)
        pen.rectangle((x, y, x + wide, y + tall), fill=ink)
        pen.text((x + 3, y), caption, fill="black", font=font)


def captioned(image: Image.Image, lines: Iterable[str]) -> Image.Image:
    """The image above some lines of text, which cover none of it."""
    width = max(image.width, NARROWEST_CAPTION)
    size = round(CAPTION_SIZE * max(1, width / SIDE))
    font, margin = ImageFont.load_default(size), size // 3
    letters = int((width - 2 * margin) / font.getlength("0"))
    text = "\n".join(textwrap.fill(line.strip(), letters) for line in lines)
    tall = ImageDraw.Draw(image).multiline_textbbox((0, 0), text, font)[3]
    canvas = Image.new("RGB", (width, image.height + int(tall) + 2 * margin), "white")
    canvas.paste(image)
    ImageDraw.Draw(canvas).multiline_text((margin, image.height + margin), text, "black", font)
    return canvas


def faded(image: Image.Image) -> Image.Image:
    """The image in dark grey, so that its only colours are those drawn on it."""
    return ImageEnhance.Brightness(image.convert("L")).enhance(0.6).convert("RGB")


def differing_pixels(image: Image.Image, expected: Array, actual: Array) -> Difference:
    """Mark where two masks differ."""
    return marked_pixels(image, expected != actual)


def marked_pixels(image: Image.Image, differs: Array) -> Difference:
    """Mark the pixels that are true. They may be more than the image has, and none is lost."""
    shares = Image.fromarray(differs.astype(np.float32)).resize(image.size, Image.Resampling.BOX)
    marked = faded(image)
    marked.paste(CHANGE_COLOURS["pixels"], mask=Image.fromarray(np.asarray(shares) > 0))
    return Difference(marked, {"pixels": int(differs.sum())}, differs.size)
