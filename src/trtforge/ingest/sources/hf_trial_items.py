"""The items on which a model that generates is exported and proved, for each kind of input.

Making them also shows how the model's processor works, which goes into its `ExportInfo`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtforge.core.config.data import AudioPreprocess
from trtforge.core.errors import TrtforgeError
from trtforge.ingest.sources import hf_images
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.ingest.sources.hf_tokenizers import generation_rules
from trtforge.ingest.sources.torch_onnx import Tensors
from trtforge.ingest.trial_images import grainy_images
from trtforge.runtime.drivers.loop import record as names
from trtforge.tasks.modalities.spectra import MEL_FILTERS, Spectrum

SECONDS = 30
TRIAL_TEXTS = ("One, two.", "It was the first of several long days at sea, and the wind had")
TRIAL_IMAGE_SIZES = ((640, 48), (90, 120))


@dataclass
class Items:
    """Trial items, with the processors that made them."""

    padded: Tensors
    """Some trial items, as the graph takes them."""
    alone: list[Tensors]
    """Each of those as transformers takes it."""
    saved: list[Any]
    mel_filters: Any = None

    def save_pretrained(self, folder: Path) -> None:
        """All that encoding and decoding need."""
        for each in self.saved:
            each.save_pretrained(folder)
        if self.mel_filters is not None:
            np.save(folder / MEL_FILTERS, self.mel_filters)


def texts(load: Callable[[str], Any], length: int, has_encoder: bool, info: ExportInfo) -> Items:
    """Return two prompts, padded to `length`."""
    tokenizer = load("AutoTokenizer")
    info.text = generation_rules(tokenizer, has_encoder)
    if getattr(tokenizer, "chat_template", None):
        info.notes.append("Each text is given as it is written. No chat template is put around it.")
    rows = [tokenizer(text)[names.IDS][-length:] for text in TRIAL_TEXTS]
    ids, mask = (torch.zeros(len(rows), length, dtype=torch.long) for _ in range(2))
    for number, row in enumerate(rows):
        own = slice(len(row)) if has_encoder else slice(length - len(row), None)
        ids[number, own], mask[number, own] = torch.tensor(row), 1
    alone = [
        {names.IDS: torch.tensor([row]), names.MASK: torch.ones(1, len(row)).long()} for row in rows
    ]
    return Items({names.IDS: ids, names.MASK: mask}, alone, [tokenizer])


def audio(model: Any, load: Callable[[str], Any], info: ExportInfo) -> Items:
    """Return two clips of noise, as long as the encoder takes."""
    extractor, name = load("AutoFeatureExtractor"), model.main_input_name
    rate, random = extractor.sampling_rate, np.random.default_rng(0)
    length = getattr(extractor, "n_samples", None) or SECONDS * rate
    waves = [random.standard_normal(length, np.float32) * loudness for loudness in (0.1, 0.01)]
    found = extractor(waves, sampling_rate=rate, return_tensors="pt")
    feed = {name: found[name].float()}
    items = Items(feed, [], [extractor, load("AutoTokenizer")])
    is_raw = feed[name].ndim == 2
    info.audio = AudioPreprocess(
        sample_rate=rate, normalize=is_raw and getattr(extractor, "do_normalize", False)
    )
    info.metadata["window"] = length
    info.metadata["features"] = not is_raw
    if all(hasattr(extractor, key) for key in ("mel_filters", "n_fft", "hop_length", "n_samples")):
        ours = Spectrum(extractor.mel_filters, extractor.hop_length)(waves[0], length)
        if ours.shape == feed[name].shape[1:] and np.allclose(ours, feed[name][0], atol=1e-3):
            info.metadata["hop"], items.mel_filters = extractor.hop_length, extractor.mel_filters
    if items.mel_filters is None:
        if names.MASK in inspect.signature(model.forward).parameters:
            feed[names.MASK] = torch.ones(feed[name].shape[:2], dtype=torch.long)
        if not is_raw:
            info.notes.append("This model's features come from its processor, in transformers.")
    items.alone = [{key: tensor[row : row + 1] for key, tensor in feed.items()} for row in (0, 1)]
    return items


def images(load: Callable[[str], Any], info: ExportInfo) -> Items:
    """Return two images of noise, at the one size that the processor must give every image."""
    processor, tokenizer = load("AutoImageProcessor"), load("AutoTokenizer")
    info.text = generation_rules(tokenizer, has_encoder=True)
    rows = [
        processor(image, return_tensors="pt")["pixel_values"].float()
        for image in grainy_images(TRIAL_IMAGE_SIZES)
    ]
    if rows[0].shape != rows[1].shape:
        raise TrtforgeError(
            "the model's processor gives each image a size of its own, and a model that generates "
            "from an image needs one size.",
            "Save it with a processor whose `size` has a height and a width.",
        )
    imitation = hf_images.imitation(processor, unpadded=False)
    if imitation and not imitation.edges:
        info.preprocess, info.crop_rounds_down = imitation.image, True
    else:
        info.notes.append("trtforge cannot imitate this image processor, so it needs transformers.")
    alone = [{"pixel_values": row} for row in rows]
    return Items({"pixel_values": torch.cat(rows)}, alone, [processor, tokenizer])
