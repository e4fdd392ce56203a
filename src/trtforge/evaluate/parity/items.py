"""The items to compare on: the longest and the oddest of the user's, and a few made-up ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.trial_images import grainy_images
from trtforge.tasks.modalities.image_files import image_size
from trtforge.tasks.modalities.images import LONGEST_SHAPE

MOST_ITEMS = 32
SHOWN_CHARACTERS = 200
IMAGE_SIZES = ((333, 501), (700, 301), (131, 97))
ODD_TEXT = (
    "  {} CAF\N{LATIN CAPITAL LETTER E WITH ACUTE}, isn't it?\n\t\u6771\u4eac \U0001f642 3.14 "
)
CHARACTERS_IN_A_TOKEN = 12
"""More than any tokenizer packs into one on average, so that a made-up text is surely too long."""


@dataclass
class Trial:
    """A raw item, with what messages call it."""

    value: Any
    name: str
    """It holds nothing of the item itself."""
    is_made_up: bool = False

    @property
    def shown(self) -> str:
        """The item's text or its file."""
        if isinstance(self.value, Path):
            return str(self.value)
        if isinstance(self.value, Image.Image | np.ndarray):
            return self.name
        text = repr(self.value)
        return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."


def choose(raw: Mapping[int, Any], preprocessing: Preprocessing) -> list[Trial]:
    """Return the items in the order of how much they would show."""
    trials = [Trial(value, f"item {number + 1}") for number, value in sorted(raw.items())]
    notable, made_up = CHOOSERS[preprocessing.kind](trials, preprocessing)
    spread = trials[:: -(-len(trials) // MOST_ITEMS)] if trials else []
    ordered = chain(*zip_longest(notable, made_up), spread)
    return list({each.name: each for each in ordered if each}.values())


Chosen = tuple[list[Trial], list[Trial]]


def _images(trials: list[Trial], preprocessing: Preprocessing) -> Chosen:
    sizes = {each.name: image_size(each.value) for each in trials}
    # A library would resize all of a long strip, at a cost that a bundle avoids.
    trials[:] = [t for t in trials if max(sizes[t.name]) <= LONGEST_SHAPE * min(sizes[t.name])]
    made_up = [
        Trial(image, f"a made-up image of {image.width} x {image.height}", True)
        for image in grainy_images(IMAGE_SIZES)
    ]
    measures = (lambda t: np.prod(sizes[t.name]), lambda t: np.divide(*sizes[t.name]))
    return _extremes(trials, *measures), made_up


def _texts(trials: list[Trial], preprocessing: Preprocessing) -> Chosen:
    def whole(trial: Trial) -> str:
        return trial.value if isinstance(trial.value, str) else " ".join(trial.value)

    def oddness(trial: Trial) -> int:
        return sum(
            not (each.isascii() and (each.isalnum() or each == " ")) for each in whole(trial)
        )

    def changed(name: str, change: Callable[[str], str]) -> Trial:
        value = shortest.value  # Of a pair, or of a list of words, the last part is changed.
        made = change(value) if isinstance(value, str) else [*value[:-1], change(value[-1])]
        return Trial(made, name, True)

    notable = _extremes(trials, lambda trial: len(whole(trial)), oddness)
    longest, shortest = notable[:2]
    repeats = 1 + CHARACTERS_IN_A_TOKEN * preprocessing.sizes[0].max // (1 + len(whole(longest)))
    return notable, [
        changed("a made-up text with odd characters", ODD_TEXT.format),
        changed("a made-up long text", lambda text: " ".join([text, *[whole(longest)] * repeats])),
    ]


def _audio(trials: list[Trial], preprocessing: Preprocessing) -> Chosen:
    from trtforge.tasks.modalities.audio import open_audio

    notable = _extremes(trials, lambda trial: trial.value.stat().st_size)
    rate = preprocessing.audio.sample_rate if preprocessing.audio else 16_000
    quiet = open_audio(notable[1].value, rate, lambda _: None) / 8 + 0.05
    return notable, [Trial(quiet, "a made-up quiet clip with an offset", True)]


def _extremes(trials: Sequence[Trial], *measures: Callable[[Trial], Any]) -> list[Trial]:
    return [pick(trials, key=measure) for measure in measures for pick in (max, min) if trials]


CHOOSERS: dict[str, Callable[[list[Trial], Preprocessing], Chosen]] = {
    "image": _images,
    "text": _texts,
    "audio": _audio,
}
