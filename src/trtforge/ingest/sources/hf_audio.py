"""Exporting a model of transformers that takes audio."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from trtforge.core.config.data import AudioPreprocess, Range
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_audio_mask import give_mask
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import Tensors, export_checked
from trtforge.tasks import task_class
from trtforge.tasks.modalities.audio import LENGTHS

SECONDS = {"min": 0.5, "opt": 1.0, "max": 1.7}
USUAL_RATE = 16_000
FRAME_SECONDS = 0.01  # Between two frames of a filter bank.


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """With a dynamic length, unless its processor gives every clip the same."""
    extractor, task = load("AutoFeatureExtractor"), task_class(info.task)
    rate, config, info.processor = extractor.sampling_rate, module.wrapped.config, "audio"
    random, name = np.random.default_rng(0), module.names[0]
    longest = _fixed_length(extractor, name)
    # A group norm takes in the padding in spite of a mask. With no mask, clips are not padded.
    is_masked = getattr(config, "feat_extract_norm", "") != "group"
    padding: dict[str, bool] = {} if longest else {"padding": True}
    has_own_mask = is_masked and getattr(extractor, "return_attention_mask", True)
    takes_waves = name == "input_values" and not longest
    if takes_waves and not has_own_mask and give_mask(module.wrapped.float().eval(), rate):
        is_masked = padding["return_attention_mask"] = True

    def make_feed(batch: int, at: str) -> Tensors:
        lengths = [int(rate * SECONDS[at] * (1 - row / 8)) for row in range(batch)]
        waves = [random.standard_normal(length, np.float32) / 10 for length in lengths]
        found = extractor(waves, sampling_rate=rate, return_tensors="pt", **padding)
        has_mask = "attention_mask" in found and is_masked and not longest
        masks = {"attention_mask": found["attention_mask"].long()} if has_mask else {}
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
    if longest:
        info.metadata["longest"] = longest
    else:
        steps = example[name].shape[1]
        lengths = {at: count * steps // USUAL_RATE for at, count in task.lengths or LENGTHS}
        info.default_ranges["sequence"] = Range(**lengths)
    if task.classes_are_tokens:
        info.metadata |= _framing(module.wrapped)
        info.classes = _tokens(load("AutoTokenizer"), config)
    axes = {each: {0: "batch"} if longest else {0: "batch", 1: "sequence"} for each in module.names}
    model, info.framework_error = export_checked(module, make_feed, axes, settings.opset, outputs)
    return Exported(model, info, extractor)


def _fixed_length(extractor: Any, name: str) -> int | None:
    """How many samples a processor keeps, if it pads and cuts every clip to one length."""
    rate = extractor.sampling_rate
    clips = (np.zeros(count, np.float32) for count in (rate // 2, rate))
    short, long = (np.shape(extractor(clip, sampling_rate=rate)[name]) for clip in clips)
    if short != long:
        return None
    return getattr(extractor, "n_samples", None) or int(long[1] * FRAME_SECONDS * rate)


def _tokens(tokenizer: Any, config: Any) -> list[list[str]]:
    """A CTC model's classes."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    own = {getattr(tokenizer, "word_delimiter_token", None): "|", None: "<unk>"}
    classes = [[own.get(token, token)] for token in tokens]
    if getattr(tokenizer, "do_lower_case", False):
        classes = [[name.lower()] for (name,) in classes]
    if (blank := config.pad_token_id) is not None and blank < len(tokens):
        classes[blank] = ["<blank>"]
    return classes


def _framing(model: Any) -> dict[str, list[int]]:
    """The length that gives one frame, and what each further frame takes, if the model says."""
    if (frames_of := getattr(model, "_get_feat_extract_output_lengths", None)) is None:
        return {}
    frames = frames_of(torch.arange(USUAL_RATE))
    first, second = (int((frames < count).sum()) for count in (1, 2))
    return {"framing": [first, second - first]} if second > first else {}
