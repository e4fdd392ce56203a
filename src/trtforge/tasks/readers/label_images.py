"""Labels that are images: a mask, a depth map or a target for each image of the data."""

import base64
import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from PIL import ImageOps

from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.tensors import Array
from trtforge.tasks.data import TaskData
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.image_files import note_further_frames, opened

INPUT_ENDING = re.compile(
    r"([_-]?x\d|[_.-](lr|lq|rgb|colou?rs?|image|img|input|noisy|blur))+(?=\.\w+$)", re.IGNORECASE
)
"""What data sets add to an input's name and not to its label's, as in `0801x2.png`."""


def label_files(
    items: Sequence[Item], data: TaskData, suffixes: Collection[str], what: str
) -> dict[str, Path]:
    """The file in the folder `labels` for each image that has one, by the image's name."""
    from trtforge.tasks.readers.folders import companions, files_in

    folder, names = data.labels or Path(), [item.name for item in items]
    if not folder.is_dir():
        raise TrtforgeError(f"`labels` is {folder}.", f"Give a folder with each image's {what}.")
    files = files_in(folder, suffixes, f"{what}s", data.note)
    if folder.resolve() == data.path.resolve() and not (files := sorted({*files} - {*names})):
        raise TrtforgeError(
            f"`labels` is the folder of the images, so no {what} can be told from an image.",
            f"Move the {what}s to a folder of their own.",
        )
    first = Path(files[0]).name.casefold()
    has_whole_names = any(first.startswith(Path(name).stem.casefold()) for name in names)
    known = names if has_whole_names else [INPUT_ENDING.sub("", name) for name in names]
    matched = companions(known, files, folder, what, data.note)
    found = {name: matched[key] for name, key in zip(names, known, strict=True) if key in matched}
    if lacking := [name for name in names if name not in found]:
        data.note(f"Skipped {len(lacking)} images that have no {what}: {listed(lacking, 4)}.")
    return found


def open_label(
    file: Path, size: tuple[int, int], data: TaskData, what: str, reads_palette: bool = False
) -> Array:
    """A label's own values, upright. One that is larger than its image is never decoded.

    A file with a palette gives its indices or, with `reads_palette`, the colours that they name.
    """
    with opened(file, str(file)) as image:
        if len(image.getbands()) > 1 and ";16" in str(getattr(image, "tile", "")):
            raise TrtforgeError(
                f"{file} has several channels of 16 bits, of which Pillow reads only 8.",
                "Save it with one channel.",
            )
        if sorted(image.size) == sorted(size):
            note_further_frames(image, lambda said: data.note(said.replace("{}", f"some {what}s")))
            ImageOps.exif_transpose(image, in_place=True)
        check_size(file, image.size, size)
        return np.asarray(image.convert("RGB") if reads_palette and image.mode == "P" else image)


def check_size(file: Path, own: Sequence[int], size: tuple[int, int]) -> None:
    """Refuse a label whose width and height are not its image's."""
    if tuple(own) != size:
        raise TrtforgeError(
            f"{file} is {own[0]} x {own[1]}, and its image is {size[0]} x {size[1]} when upright.",
            "Give it the image's size.",
        )


def one_plane(label: Array) -> Array | None:
    """The values of a grey image, however it was saved. None if it holds colours."""
    if label.ndim == 3 and label.shape[2] > 2 and (label[..., :3] != label[..., :1]).any():
        return None
    return label[..., 0] if label.ndim == 3 else label


def packed(label: Array) -> str:
    """An array as a label that JSON can hold."""
    np.savez_compressed(file := io.BytesIO(), label=label)
    return base64.b64encode(file.getvalue()).decode()


def unpacked(label: str) -> Array:
    """The reverse of `packed`."""
    return np.load(io.BytesIO(base64.b64decode(label)))["label"]
