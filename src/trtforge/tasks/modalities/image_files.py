"""Images, in every form that people have them, to upright images of 8 bits a channel."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.inputs import readable
from trtforge.tasks.item import Note
from trtforge.tasks.modalities.decoded_size import check_expansion

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
    ".webp",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".ogv", ".ts", ".webm", ".wmv",
}  # fmt: skip
MAX_PIXELS = 250_000_000
PIXEL_BYTES = 8
"""The memory that a pixel takes: once as it is decoded, and once in RGB."""
SEGMENTED_PIXEL_BYTES = 14
"""The same for a model whose answer has a value for each pixel."""
THINNEST = 256
"""Resizing a thinner strip takes as much memory as resizing one that is this thick."""


def open_image(
    item: Any, note: Note = lambda text: None, pixel_bytes: int = PIXEL_BYTES
) -> Image.Image:
    """A path, a file's bytes, pixels or a Pillow image: upright, and in 8 bits a channel.

    `pixel_bytes` is the memory that the task needs for each pixel.
    """
    if isinstance(item, np.ndarray):
        item = _from_array(item)
    if isinstance(item, Image.Image):
        image, name = item, str(getattr(item, "filename", "") or "in memory")
        load_pixels(image, name, pixel_bytes)
        upright = ImageOps.exif_transpose(image)
    else:
        source, name = readable(item, "an image")
        with opened(source, name) as image:
            _check_size(image, name, pixel_bytes)
            note_further_frames(image, note)
            ImageOps.exif_transpose(upright := image, in_place=True)
    if upright.mode == "F" or upright.mode.startswith("I"):
        return _in_8_bits(upright, image.format, name, note)
    if upright.mode == "P":
        upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    if upright.mode in ("RGBA", "LA") and np.asarray(upright.getchannel("A")).min() < 255:
        note("Transparency was dropped in {}.")
    return upright


@contextmanager
def opened(source: Path | io.BytesIO, name: str) -> Iterator[Image.Image]:
    """An image file whose header has been read. What goes wrong in the block names the file.

    Pillow gets a stream, because it scrambles a rotated TIFF that it maps from a path.
    """
    with (
        _reading(name),
        source.open("rb") if isinstance(source, Path) else source as stream,
        Image.open(stream) as image,
    ):
        yield image


def load_pixels(image: Image.Image, name: str, pixel_bytes: int = PIXEL_BYTES) -> None:
    """Decode a caller's Pillow image, of which `Image.open` reads only the header."""
    with _reading(name), _while_open(image, name):
        _check_size(image, name, pixel_bytes)
        if not isinstance(image, TiffImagePlugin.TiffImageFile):
            image.load()
            return
        # With no file name Pillow reads the stream, and does not map the file. See `opened`.
        filename, image.filename = image.filename, ""
        try:
            image.load()
        finally:
            image.filename = filename


def note_further_frames(image: Image.Image, note: Note) -> None:
    """Say that only one frame of an animation is read. A JPEG's further frames are previews."""
    if getattr(image, "is_animated", False) and image.format != "MPO":
        note("Only the first frame or page was read in {}.")


def image_size(item: Any, pixel_bytes: int = PIXEL_BYTES) -> tuple[int, int]:
    """The width and height that `open_image` gives. Most formats need no decoding for it."""
    if isinstance(item, Image.Image):
        return open_image(item, pixel_bytes=pixel_bytes).size
    with opened(Path(item), str(item)) as image:
        _check_size(image, str(item), pixel_bytes)
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Its `size` may be turned already.
            width = image.tag_v2[TiffImagePlugin.IMAGEWIDTH]
            height = image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (height, width) if is_turned else (width, height)


def memory_for(size: tuple[int, int], pixel_bytes: int) -> int:
    """About how many bytes it takes to answer for an image of this width and height."""
    return max(size) * max(min(size), THINNEST) * pixel_bytes


@contextmanager
def _reading(name: str) -> Iterator[None]:
    with explained(f"cannot read the image {name}.", "Replace or remove it."):
        try:
            yield
        except Image.UnidentifiedImageError:
            if Path(name).suffix.lower() in VIDEO_SUFFIXES:
                raise TrtforgeError(
                    f"{name} is a video, and an image is needed.", "Read it with trtforge.frames."
                ) from None
            raise ValueError("it is in no image format that Pillow knows") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise TrtforgeError(
                f"the image {name} has too many pixels for Pillow. {error}", "Scale it down."
            ) from None


@contextmanager
def _while_open(image: Any, name: str) -> Iterator[None]:
    """Pillow has no flag for a closed image. After a `with` block it asserts that it has a file."""
    try:
        yield
    except (AssertionError, ValueError) as error:
        if "closed" in str(error) or (isinstance(error, AssertionError) and image.fp is None):
            raise TrtforgeError(
                f"the Pillow image {name} was closed before its pixels were read.",
                "Give its path, or a `copy()` that was made while it was open.",
            ) from None
        raise


def _check_size(image: Image.Image, name: str, pixel_bytes: int) -> None:
    if 0 in image.size:
        raise TrtforgeError("the image has no pixels.", "Leave it out.")
    what = f"the image {name} is {image.width} x {image.height}"
    if image.width * image.height > MAX_PIXELS:
        raise TrtforgeError(f"{what}, and the limit is {MAX_PIXELS:,} pixels.", "Scale it down.")
    if file_bytes := _file_bytes(image):
        check_expansion(what, file_bytes, memory_for(image.size, pixel_bytes), "Scale it down.")


def _file_bytes(image: Any) -> int | None:
    """The size of the file that an image came from, if it has one that is still there."""
    with suppress(AttributeError, OSError, ValueError):
        position, size = image.fp.tell(), image.fp.seek(0, io.SEEK_END)
        image.fp.seek(position)
        return size
    with suppress(AttributeError, OSError, TypeError):
        return Path(image.filename).stat().st_size if image.filename else None
    return None


def _from_array(pixels: np.ndarray) -> Image.Image:
    if not pixels.size:
        raise TrtforgeError("the image has no pixels.", "Leave it out.")
    has_channels = pixels.ndim > 1 and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not has_channels:
        raise TrtforgeError(
            f"an image's array is {pixels.dtype} {list(pixels.shape)}.",
            "Give uint8 RGB pixels, as [height, width, 3].",
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _in_8_bits(image: Image.Image, kind: str | None, name: str, note: Note) -> Image.Image:
    """Pillow's own conversion takes every value as it is, and clips at 255."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if image.mode.startswith("I;16") or (image.mode, kind) == ("I", "PPM"):
        if 0 < high < 2**12:
            raise TrtforgeError(
                f"the image {name} has 16 bits, and its largest value is only {high}, so it would "
                "be nearly black.",
                "Stretch its values to 0..65535, or give arrays in an .npz file.",
            )
        note("Pixels of 16 bits were scaled from 0..65535 to 8 bits in {}.")
        return Image.fromarray((values >> 8).astype(np.uint8))
    if not 0 <= low <= high <= 255:
        raise TrtforgeError(
            f"the image {name} has values from {low:g} to {high:g}, which could be on any scale.",
            "Scale them to 0..1, or give arrays in an .npz file.",
        )
    top = 1 if image.mode == "F" and high <= 1 else 255
    note(f"Pixels of 32 bits were taken to span 0..{top}, and rounded to 8 bits, in {{}}.")
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
