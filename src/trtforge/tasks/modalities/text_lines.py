"""The image of a line of text to a model's input: at the model's height, and at its own width.

A line's input depends on that line alone, so its answer is the same in any batch.
"""

import math
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from trtforge.core.config.data import ImagePreprocess
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array
from trtforge.tasks.item import Note, Window
from trtforge.tasks.modalities.images import ImageEncoder

MOST_HEIGHTS = 1000
"""An image that is wider than so many times its height is no line, and would take gigabytes."""
OVERLAP_HEIGHTS = 6
"""Two windows share at least so many times their height, or half their width if that is less."""


class LineEncoder:
    """Turns lines into a model's inputs. A window's `about` is its first column and its width."""

    def __init__(self, preprocessing: Preprocessing, processor_folder: Path) -> None:
        self._settings = preprocessing.image or ImagePreprocess()
        self._name, self._axis = preprocessing.inputs[0], 2 if preprocessing.channels_last else 3
        self._height, self._widths = preprocessing.sizes[0].opt, preprocessing.sizes[1]
        self._preprocessing = preprocessing
        stretched = self._settings.model_copy(update={"resize": "stretch"})
        self._images = ImageEncoder(
            preprocessing.model_copy(update={"image": stretched}), processor_folder
        )

    def windows(self, image: Image.Image, note: Note) -> list[Window]:
        """A narrow line is padded on the right, and a wide one is run in overlapping windows."""
        widths = self._widths
        if self._settings.resize == "stretch":
            return [self._window(self._scaled(image, widths.opt), 0, widths.opt)]
        if image.width > MOST_HEIGHTS * image.height:
            raise TrtforgeError(
                f"the image is {image.width} x {image.height}, and a line may be at most "
                f"{MOST_HEIGHTS:,} times as wide as it is high.",
                "Check that it holds a whole line, or split it.",
            )
        exact = self._height * (image.width / image.height)
        # As PaddleOCR rounds it: up where there is padding to take the column, and else down.
        width = min(math.ceil(exact), max(int(exact), widths.min, 1))
        line = self._scaled(image, width)
        if width <= widths.max:
            buckets = self._preprocessing.buckets or [widths.min]
            padded = next((each for each in buckets if each >= width), width)
            return [self._window(line, 0, padded)]
        note(
            f"The line is over {widths.max:,} pixels wide, and ran in overlapping windows, in {{}}."
        )
        step = widths.max - min(OVERLAP_HEIGHTS * self._height, widths.max // 2)
        # The last ends with the line, since a model may read the edge of any padding as a stroke.
        last = width - widths.max
        starts = np.linspace(0, last, 1 + math.ceil(last / step)).round().astype(int).tolist()
        return [self._window(line, start, widths.max) for start in starts]

    def _scaled(self, image: Image.Image, width: int) -> Array:
        return self._images.arrays(image, self._height, width)[self._name]

    def _window(self, line: Array, start: int, width: int) -> Window:
        own = line.take(range(start, min(start + width, line.shape[self._axis])), self._axis)
        padding = self._padding.repeat(width - own.shape[self._axis], self._axis)
        return Window({self._name: np.concatenate([own, padding], self._axis)}, [start, width])

    @cached_property
    def _padding(self) -> Array:
        """One column of the fill colour. A colour that is as near to 0 as one can be, is 0."""
        colour = np.resize(self._settings.fill, 3).tolist()
        column = self._scaled(Image.new("RGB", (1, self._height), tuple(colour)), 1)
        half_level = 0.501 * self._settings.scale / min(self._settings.std)
        return np.where(np.abs(column) <= half_level, 0, column)
