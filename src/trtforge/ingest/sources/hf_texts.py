"""Exporting a model of transformers that takes text."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import Tensors, export_checked

DEFAULT_SEQUENCE = 128
MOST_PROBED = 1024
RESERVED_POSITIONS = 4


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """With a dynamic length, and the inputs that both its tokenizer and the model know."""
    tokenizer, info.processor = load("AutoTokenizer"), "text"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if type(module.wrapped).__name__.endswith("ForSequenceClassification"):
        _name_padding(module.wrapped.config.get_text_config(), tokenizer, info)
    taken = inspect.signature(module.wrapped.forward).parameters
    module.names = [name for name in tokenizer("text") if name in taken]

    def encoded(batch: int, length: int) -> Tensors:
        texts = [" ".join(["one two three"] * (1 + 9 * row)) for row in range(batch)]
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        found = tokenizer(texts, max_length=length, **options)
        return {name: found[name] for name in module.names}

    longest = _longest(module, tokenizer)
    info.size_limits = {"sequence": longest}
    info.default_sizes = {"sequence": min(DEFAULT_SEQUENCE, longest)}
    lengths = Range(min=5, opt=16, max=77).within(longest)
    axes = {name: {0: "batch", 1: "sequence"} for name in module.names}
    model, info.framework_error = export_checked(
        module,
        lambda batch, at: encoded(batch, getattr(lengths, at)),
        axes,
        settings.opset,
        outputs,
    )
    return Exported(model, info, tokenizer)


def _name_padding(config: Any, tokenizer: Any, info: ExportInfo) -> None:
    """A decoder classifies by its last token that is not padding, so it must know that token."""
    if getattr(config, "pad_token_id", 0) is not None or tokenizer.pad_token_id is None:
        return
    if tokenizer("text")["input_ids"][-1] == tokenizer.pad_token_id:
        raise TrtforgeError(
            "the model's config.json has no pad_token_id, and its tokenizer ends every text with "
            "its padding token, so it is not clear which token the model is to read.",
            "Set pad_token_id there, as it was in training.",
        )
    config.pad_token_id = tokenizer.pad_token_id
    info.notes.append("The model's config.json has no pad_token_id, so its tokenizer's is used.")


def _longest(module: Any, tokenizer: Any) -> int:
    """Some models keep their first positions for padding, and no config says so."""
    positions = getattr(module.wrapped.config, "max_position_embeddings", None)
    if not positions or positions < 0 or tokenizer.model_max_length < positions:
        return min(tokenizer.model_max_length, 2**31)
    for length in range(positions, positions - RESERVED_POSITIONS, -1):
        if positions > MOST_PROBED:
            break
        found = tokenizer("a " * length, truncation=True, max_length=length, return_tensors="pt")
        try:
            with torch.no_grad():
                module(*(found[name] for name in module.names))
        except (IndexError, RuntimeError):
            continue
        return length
    return positions
