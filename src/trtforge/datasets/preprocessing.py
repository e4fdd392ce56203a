"""An image or a text to a model's inputs. The pipeline and `predict` share this one path."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image, ImageOps

from trtforge.batching import Pixels
from trtforge.config.data import ImagePreprocess
from trtforge.errors import TrtforgeError, explained, listed
from trtforge.inputs import existing_file
from trtforge.stored import Document
from trtforge.tensors import Array, Arrays, Shape

Sizes = Mapping[tuple[str, int], int]
MAX_PIXELS = 250_000_000
LONGEST_SHAPE = 64  # Width over height, or the reverse.
LONGEST_TOKEN = 1000  # In characters.
Image.MAX_IMAGE_PIXELS = None  # The limit is ours, with a message of ours.


class Preprocessing(Document):
    """Saved in one folder with the files of its Hugging Face processor, if it has one."""

    FILE: ClassVar[str] = "preprocessing.json"

    kind: Literal["image", "text"]
    inputs: list[str]
    image: ImagePreprocess | None = None
    """None where a Hugging Face processor does the work."""
    channels: int = 3
    channels_last: bool = False


class Encoder:
    def __init__(self, preprocessing: Preprocessing, processor_folder: Path) -> None:
        self.preprocessing, self._folder = preprocessing, processor_folder

    def image(self, picture: Image.Image, height: int, width: int) -> Arrays:
        """A picture as the model's one input."""
        how = self.preprocessing
        picture = picture.convert("L" if how.channels == 1 else "RGB")
        if how.image is None:
            array = self._processed(picture, height, width)
        else:
            array = _normalized(_resized(picture, height, width, how.image), how.image)
            array = (array if how.channels_last else array.transpose(2, 0, 1))[None]
        return {how.inputs[0]: array}

    def sides(self, shape: Shape) -> Shape:
        """The height and width in an input's shape."""
        return shape[1:3] if self.preprocessing.channels_last else shape[2:]

    def pixels(self, shape: Shape) -> Pixels:
        """How raw pixels map to the input, found from a black picture and a white one."""
        last, (height, width) = self.preprocessing.channels_last, self.sides(shape)
        middle = np.s_[0, height // 2, width // 2] if last else np.s_[0, :, height // 2, width // 2]
        black, white = (
            array[middle]
            for colour in ("black", "white")
            for array in self.image(
                Image.new("RGB", (width, height), colour), height, width
            ).values()
        )
        return Pixels(
            gain=((white - black) / 255).tolist(), offset=black.tolist(), channels_last=last
        )

    def is_cut(self, text: str, pair: str | None, length: int) -> bool:
        """Whether it has more tokens than this."""
        options = {"truncation": True, "max_length": length + 1}
        return (
            len(self._processor(*self._heads(text, pair, length), **options)["input_ids"]) > length
        )

    def text(self, text: str, pair: str | None, length: int) -> Arrays:
        """A text, or a pair of texts, padded or cut to a length."""
        encoded = self._processor(
            *self._heads(text, pair, length),
            padding="max_length",
            truncation=True,
            max_length=length,
            return_tensors="np",
            return_attention_mask=True,
            return_token_type_ids=True,
        )
        if missing := [name for name in self.preprocessing.inputs if name not in encoded]:
            raise TrtforgeError(
                f"the tokenizer gives {listed(encoded)}, but the model also takes "
                f"{listed(missing)}.",
                "Tokenize in a `module:function` loader.",
            )
        return {name: encoded[name] for name in self.preprocessing.inputs}

    def _heads(self, text: str, pair: str | None, length: int) -> list[str | None]:
        """A tokenizer works through all of a text before it cuts, at 100 times its size."""
        most, from_end = LONGEST_TOKEN * (length + 1), self._processor.truncation_side == "left"
        return [each and (each[-most:] if from_end else each[:most]) for each in (text, pair)]

    def _processed(self, picture: Image.Image, height: int, width: int) -> Array:
        if "shortest_edge" in (size := dict(self._processor.size or {})) and size["shortest_edge"]:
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
            import transformers

            is_image = self.preprocessing.kind == "image"
            loader = transformers.AutoImageProcessor if is_image else transformers.AutoTokenizer
            return loader.from_pretrained(self._folder, trust_remote_code=False)


def open_image(path: Path, note: Callable[[str], None] = lambda text: None) -> Image.Image:
    """Upright, in 8 bits a channel. `note` is told what was lost, with `{}` for which images."""
    file = existing_file(path, "an image")
    with (
        explained(f"cannot read the image {file}.", "Replace or remove it."),
        Image.open(file) as picture,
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


def _in_8_bits(
    picture: Image.Image, kind: str | None, file: Path, note: Callable[[str], None]
) -> Image.Image:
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


def _middle(picture: Image.Image, longest: int = LONGEST_SHAPE) -> Image.Image:
    """Without the ends of a long strip, which would be resized only to be cropped away."""
    width, height = (min(side, longest * min(picture.size)) for side in picture.size)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height)) if left or top else picture


def _resized(picture: Image.Image, height: int, width: int, how: ImagePreprocess) -> Array:
    tall, wide = int(height / how.crop_fraction), int(width / how.crop_fraction)
    if how.resize == "crop":
        picture = _middle(picture, max(LONGEST_SHAPE, 2 * wide // tall, 2 * tall // wide))
        if picture.width * tall >= picture.height * wide:
            wide = tall * picture.width // picture.height
        else:
            tall = wide * picture.height // picture.width
    resized = picture.resize((wide, tall), Image.Resampling[how.interpolation.upper()])
    top, left = round((tall - height) / 2), round((wide - width) / 2)
    return np.atleast_3d(np.asarray(resized.crop((left, top, left + width, top + height))))


def _normalized(pixels: Array, how: ImagePreprocess) -> Array:
    if not {len(how.mean), len(how.std)} <= {1, pixels.shape[2]}:
        raise TrtforgeError(f"preprocess: mean and std take one number, or {pixels.shape[2]}.")
    values = (pixels[..., ::-1] if how.channels == "bgr" else pixels).astype(np.float32)
    return (values * np.float32(how.scale) - np.array(how.mean, "f")) / np.array(how.std, "f")
