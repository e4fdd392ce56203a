"""Small pictures of the samples whose prediction changed, as the model saw them."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from trtforge.samples import SampleSet
from trtforge.validate.findings import ChangedSample

SIDE = 72


def add_thumbnails(
    changed: Sequence[ChangedSample], samples: SampleSet, channels_last: bool
) -> None:
    """Give each changed sample a small picture of what the model saw."""
    wanted = {sample.index: sample for sample in changed}
    for sample in samples:
        if (index := sample.number) in wanted:
            pixels = next(iter(sample.arrays.values()))[0].astype(np.float32)
            pixels = pixels if channels_last else pixels.transpose(1, 2, 0)
            pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255
            picture = Image.fromarray(pixels.astype(np.uint8).repeat(3 // pixels.shape[2], 2))
            picture.thumbnail((SIDE, SIDE))
            picture.save(encoded := io.BytesIO(), "JPEG")
            wanted[index].thumbnail = base64.b64encode(encoded.getvalue()).decode()
