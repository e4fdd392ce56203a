"""Image files, as people have them, to upright pictures of 8 bits a channel."""

from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trtforge.errors import TrtforgeError, explained
from trtforge.inputs import readable
from trtforge.items.item import Note

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
    ".webp",
}  # fmt: skip
MAX_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = None  # The limit is ours, with a message of ours.


def open_image(item: Any, note: Note = lambda text: None) -> Image.Image:
    """A path, a file's bytes, pixels or a Pillow image: upright, and in 8 bits a channel."""
    sides = item.size if isinstance(item, Image.Image) else getattr(item, "shape", ())
    if 0 in sides:
        raise TrtforgeError("the image has no pixels.", "Leave it out.")
    if isinstance(item, Image.Image):
        return ImageOps.exif_transpose(item)
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or item.ndim < 2 or item.shape[2:] not in ((), (1,), (3,), (4,)):
            raise TrtforgeError(
                f"an image's array is {item.dtype} {list(item.shape)}.",
                "Give uint8 RGB pixels, as [height, width, 3].",
            )
        return Image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item)
    source, file = readable(item, "an image")
    with (
        explained(f"cannot read the image {file}.", "Replace or remove it."),
        Image.open(source) as picture,
    ):
        if picture.width * picture.height > MAX_PIXELS:
            raise TrtforgeError(
                f"{file} is {picture.width} x {picture.height}, and the limit is {MAX_PIXELS:,} "
                "pixels.",
                "Scale it down.",
            )
        # A JPEG's further frames are previews.
        if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":
            note("Only the first frame or page was read in {}.")
        upright = ImageOps.exif_transpose(picture)
    if upright.mode == "F" or upright.mode.startswith("I"):
        return _in_8_bits(upright, picture.format, file, note)
    upright = upright.convert("RGBA") if upright.mode == "P" else upright
    if upright.mode in ("RGBA", "LA") and np.asarray(upright.getchannel("A")).min() < 255:
        note("Transparency was dropped in {}.")
    return upright


def image_size(item: Any) -> tuple[int, int]:
    """The width and height of the upright image, with no need to decode it."""
    if isinstance(item, Image.Image):
        return item.size
    with (
        explained(f"cannot read the image {item}.", "Replace or remove it."),
        Image.open(item) as picture,
    ):
        is_turned = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (picture.height, picture.width) if is_turned else picture.size


def _in_8_bits(picture: Image.Image, kind: str | None, file: str, note: Note) -> Image.Image:
    """Pillow's own conversion takes every value as it is, and clips at 255."""
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    if picture.mode.startswith("I;16") or (picture.mode, kind) == ("I", "PPM"):
        if 0 < high < 2**12:
            raise TrtforgeError(
                f"{file} has 16 bits, and its largest value is only {high}, so it would be nearly "
                "black.",
                "Stretch its values to 0..65535, or give arrays in an .npz file.",
            )
        note("Pixels of 16 bits were scaled from 0..65535 to 8 bits in {}.")
        return Image.fromarray((values >> 8).astype(np.uint8))
    if not 0 <= low <= high <= 255:
        raise TrtforgeError(
            f"{file} has values from {low:g} to {high:g}, which could be on any scale.",
            "Scale them to 0..1, or give arrays in an .npz file.",
        )
    top = 1 if picture.mode == "F" and high <= 1 else 255
    note(f"Pixels of 32 bits were taken to span 0..{top}, and rounded to 8 bits, in {{}}.")
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
