"""The pictures of `trtforge predict --draw`: one PNG file for each image, with its answer."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.stored import write_atomically
from trtforge.runtime.gpu.pixels import GpuImage
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.drawing import captioned
from trtforge.tasks.modalities.image_files import open_image
from trtforge.tasks.task import Task

FRAME_DIGITS = 6
SOFTWARE = "trtforge"
"""Each picture names this as its maker, and only such a file is ever replaced."""


def picture_files(folder: Path, items: Sequence[Item], task: Task) -> list[Path]:
    """Return a file for each item, named after it. Images that share a name get numbers."""
    takes = "texts too" if task.preprocessing.paired else task.preprocessing.kind
    if takes != "image":
        raise TrtforgeError(
            f"--draw draws answers on images, and this model takes {takes}.", "Leave it out."
        )
    if folder.exists() and not folder.is_dir():
        raise TrtforgeError(f"--draw takes a folder, and {folder} is a file.", "Name another.")
    given, files = {Path(item.name).resolve() for item in items}, dict[str, Path]()
    for item in items:
        stem, number = Path(item.name).stem, 1
        name = f"{stem}.png"
        while name.casefold() in files:
            name = f"{stem}-{(number := number + 1)}.png"
        file = files[name.casefold()] = folder / name
        if file.resolve() in given or (file.exists() and not _is_own(file)):
            raise TrtforgeError(f"--draw would replace {file}.", "Name another folder.")
    return list(files.values())


def frame_file(video_file: Path, number: int, task: Task) -> Path:
    """Return the file for one frame. A video's frames have a folder in place of its one file.

    The first frame clears it of those that were drawn before, which may be of a longer video.
    """
    folder = video_file.with_suffix("")
    if number == 0:
        for earlier in filter(_is_own, list(folder.glob("[0-9]" * FRAME_DIGITS + ".png"))):
            earlier.unlink()
    return picture_files(folder, [Item(None, f"{number:0{FRAME_DIGITS}}")], task)[0]


def write_picture(file: Path, task: Task, item: Item, answer: Any, lines: Sequence[str]) -> None:
    """Write an image with its answer. `lines` go under it if the task has nothing to draw."""
    value = np.asarray(item.value) if isinstance(item.value, GpuImage) else item.value
    image = open_image(value).convert("RGB")
    picture = task.draw(image, answer) or captioned(image, lines)
    (info := PngInfo()).add_text("Software", SOFTWARE)
    picture.save(encoded := io.BytesIO(), "PNG", pnginfo=info, compress_level=1)
    with explained(f"cannot write {file}.", "Give --draw a folder that you may write to."):
        write_atomically(file, encoded.getvalue())


def _is_own(file: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(file) as image:
        return image.info.get("Software") == SOFTWARE
    return False
