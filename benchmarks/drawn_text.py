"""Seeded images of printed text, as PaddleOCR's three models take them."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

WORDS = "Total invoice 2024 street North price 18.50 Exit open daily Coffee ticket No. 731 station"


def _canvas(random: np.random.Generator, width: int, height: int) -> Image.Image:
    shades = random.integers(150, 256, (3, 4, 3), dtype="u1")
    return Image.fromarray(shades).resize((width, height), Image.Resampling.BICUBIC)


def _write(random: np.random.Generator, image: Image.Image, at: tuple[int, int], size: int) -> None:
    text, ink = " ".join(random.choice(WORDS.split(), 3)), tuple(random.integers(0, 110, 3))
    ImageDraw.Draw(image).text(at, text, ink, ImageFont.load_default(size))


def _scanned(random: np.random.Generator, image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.2))), "f")
    noisy = np.clip(pixels + random.normal(0, 6, pixels.shape), 0, 255).round()
    return (noisy.transpose(2, 0, 1) / 127.5 - 1).astype("f")


def lines(count: int, width: int, turned: bool = False) -> np.ndarray:
    """Lines of text, 48 pixels high. With `turned`, every other one is upside down."""
    random, found = np.random.default_rng(0), []
    for number in range(count):
        image = _canvas(random, width, 48)
        _write(random, image, (4, 2), int(random.integers(26, 38)))
        found.append(_scanned(random, image.rotate(180 * (turned and number % 2))))
    return np.stack(found)


def pages(count: int, side: int) -> np.ndarray:
    """Square pages, each with a few lines."""
    random, found = np.random.default_rng(0), []
    for _ in range(count):
        image = _canvas(random, side, side)
        for top in range(8, side - 32, 48):
            _write(
                random, image, (int(random.integers(side // 3)), top), int(random.integers(12, 30))
            )
        found.append(_scanned(random, image))
    return np.stack(found)
