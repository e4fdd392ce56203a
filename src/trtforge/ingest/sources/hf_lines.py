"""Exporting a CTC text recogniser of transformers, which takes a line of any width."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE
from trtforge.ingest.sources.images import export_image_model
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.trial_images import MEAN_GAP, grainy_images
from trtforge.tasks.modalities.text_lines import LineEncoder
from trtforge.tasks.text_recognition.alphabet import BLANK

TRIAL_SIZES = ((400, 130), (301, 30))


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """With the characters and the widths of its processor, whose first token is the blank."""
    processor = load("AutoImageProcessor")
    height, least = processor.size["height"], processor.size["width"]
    widths = Range(min=least, opt=least, max=processor.max_image_width)
    info.preprocess = _imitation(processor, [Range.only(height), widths])
    info.default_ranges = {"width": widths}
    info.classes = [[name if at else BLANK] for at, name in enumerate(processor.character_list)]
    return export_image_model(
        module, ["pixel_values", *outputs], (3, height, least), settings, info
    )


def _imitation(processor: Any, sizes: list[Range]) -> ImagePreprocess:
    """Processors differ in the order of the colours, and in whether they antialias."""
    mean, std = (np.ravel(each).tolist() for each in (processor.image_mean, processor.image_std))
    images = grainy_images(TRIAL_SIZES)
    theirs = [processor(image, return_tensors="np")["pixel_values"] for image in images]
    for channels, antialias in product(("rgb", "bgr"), (True, False)):
        fill = [round(255 * each) for each in (mean[::-1] if channels == "bgr" else mean)]
        found = ImagePreprocess(
            channels=channels, antialias=antialias, mean=mean, std=std, fill=fill
        )
        record = Preprocessing(kind="image", inputs=["x"], sizes=sizes, image=found)
        encoder = LineEncoder(record, Path())
        ours = (encoder.windows(image, lambda _: None)[0].arrays["x"] for image in images)
        if all(
            a.shape == b.shape and np.abs(a - b).mean() * 255 * np.mean(std) <= MEAN_GAP
            for a, b in zip(ours, theirs, strict=True)
        ):
            return found
    raise TrtforgeError("trtforge cannot imitate how this processor prepares a line.", OWN_CODE)
