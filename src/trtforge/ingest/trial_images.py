"""Made-up images, on which trtforge's preprocessing is compared with a library's."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from trtforge.core.tensors import Array

MEAN_GAP = 0.6
"""The grey levels by which two inputs may differ on average, as libraries round differently."""


def grainy_images(sizes: Iterable[tuple[int, int]]) -> list[Image.Image]:
    """A seeded image of each width and height. Grain shows any difference in resizing."""
    random, images = np.random.default_rng(0), []
    for width, height in sizes:
        grain = random.integers(256, size=(height // 3, width // 3, 3), dtype=np.uint8)
        images.append(Image.fromarray(grain).resize((width, height)))
    return images


def unmasked_pixels(inputs: Mapping[str, Any]) -> Array:
    """A processor's `pixel_values` for one image, without any padding that its mask hides."""
    pixels = np.asarray(inputs["pixel_values"])
    if "pixel_mask" not in inputs:
        return pixels
    mask = np.asarray(inputs["pixel_mask"])[0]
    return pixels[:, :, : mask[:, 0].sum(), : mask[0].sum()]
