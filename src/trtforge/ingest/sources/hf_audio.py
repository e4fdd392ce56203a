"""Exporting a model of transformers that takes sound, and scores each frame's tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from trtforge.core.config.data import AudioPreprocess, Range
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import Tensors, export_checked
from trtforge.tasks import task_class

SECONDS = {"min": 0.5, "opt": 1.0, "max": 1.7}
USUAL_RATE = 16_000


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """With a dynamic length. Its classes are its tokens."""
    extractor, tokenizer = load("AutoFeatureExtractor"), load("AutoTokenizer")
    rate, config, info.processor = extractor.sampling_rate, module.wrapped.config, "audio"
    random, name = np.random.default_rng(0), module.names[0]

    def make_feed(batch: int, at: str) -> Tensors:
        lengths = [int(rate * SECONDS[at] * (1 - row / 8)) for row in range(batch)]
        waves = [random.standard_normal(length, np.float32) / 10 for length in lengths]
        found = extractor(waves, sampling_rate=rate, padding=True, return_tensors="pt")
        masks = (
            {"attention_mask": found["attention_mask"].long()} if "attention_mask" in found else {}
        )
        return {name: found[name].to(torch.float32), **masks}

    example = make_feed(1, "opt")
    module.names, is_raw = list(example), example[name].ndim == 2
    info.audio = AudioPreprocess(
        sample_rate=rate, normalize=is_raw and getattr(extractor, "do_normalize", False)
    )
    if not is_raw:
        info.metadata["features"] = True
        info.notes.append(
            "This model's features come from its processor, which needs transformers."
        )
    steps, usual = example[name].shape[1], task_class(info.task).lengths or ()
    info.default_ranges["sequence"] = Range(**{at: n * steps // USUAL_RATE for at, n in usual})
    info.metadata |= _framing(module.wrapped)
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    own = {getattr(tokenizer, "word_delimiter_token", None): "|", None: "<unk>"}
    info.classes = [[own.get(token, token)] for token in tokens]
    if (blank := config.pad_token_id) is not None and blank < len(tokens):
        info.classes[blank] = ["<blank>"]
    axes = {each: {0: "batch", 1: "sequence"} for each in module.names}
    model, info.framework_error = export_checked(module, make_feed, axes, settings.opset, outputs)
    return Exported(model, info, extractor)


def _framing(model: Any) -> dict[str, list[int]]:
    """The length that gives one frame, and what each further frame takes, if the model says."""
    if (frames_of := getattr(model, "_get_feat_extract_output_lengths", None)) is None:
        return {}
    frames = frames_of(torch.arange(USUAL_RATE))
    first, second = (int((frames < count).sum()) for count in (1, 2))
    return {"framing": [first, second - first]} if second > first else {}
