"""Exporting a model of transformers that takes text."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.preprocessing import MASK, TextRules
from trtforge.core.tensors import Array, Arrays
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE
from trtforge.ingest.sources.hf_tokenizers import text_rules
from trtforge.ingest.sources.padding import TRIAL_LENGTHS, TRIAL_PADDING, harmless_padding, padded
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import Tensors, export_checked
from trtforge.tasks import task_class

DEFAULT_LENGTHS = Range(min=8, opt=128, max=512)
LONGEST_DEFAULT = 1024
"""Attention's memory grows with the square of the length, so a larger limit must be asked for."""
NO_LIMIT = 2**31
RESERVED_POSITIONS = 4
NO_TOKEN = -1


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """With a dynamic length, and the inputs that both its tokenizer and the model know."""
    tokenizer = load("AutoTokenizer")
    info.text = text_rules(tokenizer)
    trials = Trials(module, tokenizer, info.text)
    return export_texts(trials, tokenizer.model_max_length, outputs, settings, info)


class Trials:
    """Runs a wrapped model on made-up texts. Making one settles the names of the model's inputs."""

    def __init__(self, module: Any, tokenizer: Any, rules: TextRules, prompt_tokens: int = 0):
        self.module, self.tokenizer, self.rules = module.eval(), tokenizer, rules
        self.prompt_tokens = prompt_tokens
        taken = inspect.signature(module.wrapped.forward).parameters
        with explained("the model's tokenizer does not take a plain text.", OWN_CODE):
            found = tokenizer("text", return_attention_mask=True)
        module.names = [name for name in found if name in taken]

    def text(self, length: int) -> Arrays:
        """Return the inputs of an unpadded text of so many tokens."""
        length = max(length, self.tokenizer.num_special_tokens_to_add() + 1)
        found = self.tokenizer(
            "one two three " * length,
            truncation=True,
            max_length=length,
            return_attention_mask=True,
        )
        return {name: np.array([found[name]], np.int64) for name in self.module.names}

    def batch(self, rows: int, length: int) -> Tensors:
        """Return texts of different lengths, padded as they are in a bundle."""
        shortest = min(length, self.prompt_tokens + 5)
        counts = [shortest if row % 2 else length for row in range(rows)]
        side, token = self.rules.padding_side, self.rules.padding_token
        texts = [self.text(count) for count in counts]
        texts = [padded(text, length - text["input_ids"].size, side, token) for text in texts]
        return {
            name: torch.from_numpy(np.concatenate([text[name] for text in texts]))
            for name in self.module.names
        }

    def run(self, text: Arrays) -> list[Array]:
        """Return the model's outputs."""
        with torch.no_grad():
            outputs = self.module(*map(torch.from_numpy, text.values()))
        return [each.numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]


def export_texts(
    trials: Trials, limit: int, outputs: Sequence[str], settings: ExportSettings, info: ExportInfo
) -> Exported:
    """Export a text model that takes at most `limit` tokens, if it has that many positions."""
    module, info.processor = trials.module, "text"
    if type(module.wrapped).__name__.endswith("ForSequenceClassification"):
        _name_padding(module.wrapped.config.get_text_config(), trials, info)
    lengths = settle_lengths(trials, limit, info)
    axes = {name: {0: "batch", 1: "sequence"} for name in module.names}
    model, info.framework_error = export_checked(
        module,
        lambda batch, at: trials.batch(batch, getattr(lengths, at)),
        axes,
        settings.opset,
        outputs,
    )
    return Exported(model, info, trials.tokenizer)


def settle_lengths(trials: Trials, limit: int, info: ExportInfo) -> Range:
    """Record how the model's texts are cut and padded. Return the lengths to check an export at."""
    name = type(trials.module.wrapped).__name__
    with explained(f"a {name} does not run on a text alone.", OWN_CODE):
        longest = _longest(trials, limit)
        _choose_padding(trials, longest, info)
        info.default_ranges = _default_lengths(trials, longest, info)
    info.size_limits = {"sequence": longest}
    info.default_sizes = {"sequence": min(DEFAULT_LENGTHS.opt, longest)}
    low, usual, high = (trials.prompt_tokens + length for length in (5, 16, 77))
    return Range(min=low, opt=usual, max=high).within(longest)


def _name_padding(config: Any, trials: Trials, info: ExportInfo) -> None:
    """A decoder classifies by its last token that is not padding, so it must know that token."""
    if getattr(config, "pad_token_id", 0) is not None:
        return
    if trials.tokenizer("text")["input_ids"][-1] == trials.rules.padding_token:
        raise TrtforgeError(
            "the model's config.json has no pad_token_id, and its tokenizer ends every text with "
            "its padding token, so it is not clear which token the model is to read.",
            "Set pad_token_id there, as it was in training.",
        )
    model, config.pad_token_id = trials.module.wrapped, NO_TOKEN

    # Any real token could end a text, so the mask marks the padding with one that does not exist.
    def marked(_: Any, args: Any, inputs: dict[str, Any]) -> Any:
        if MASK not in inputs:
            return None
        return args, inputs | {"input_ids": inputs["input_ids"].where(inputs[MASK] > 0, NO_TOKEN)}

    model.register_forward_pre_hook(marked, with_kwargs=True)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0].clamp(min=0))
    info.notes.append(
        "The model's config.json has no pad_token_id, so it reads a text's last token."
    )


def _longest(trials: Trials, limit: int) -> int:
    """Some models keep their first positions for padding, and no config says so."""
    positions = getattr(trials.module.wrapped.config, "max_position_embeddings", None)
    if not positions or positions < 0 or limit < positions:
        return min(limit, NO_LIMIT)
    if positions > LONGEST_DEFAULT + RESERVED_POSITIONS:
        return positions
    # A model with rotary or relative positions runs past them, and its library then lets it.
    with suppress(IndexError, RuntimeError, ValueError):
        trials.run(trials.text(positions + RESERVED_POSITIONS))
        return min(limit, NO_LIMIT)
    for length in range(positions, positions - RESERVED_POSITIONS, -1):
        try:
            trials.run(trials.text(length))
        except (IndexError, RuntimeError):
            continue
        return length
    return positions


def _choose_padding(trials: Trials, longest: int, info: ExportInfo) -> None:
    """The truth is the answer to one text alone, whichever side its tokenizer would pad."""
    rules, config = trials.rules, trials.module.wrapped.config.get_text_config()
    tokens = [rules.padding_token, getattr(config, "pad_token_id", None)]
    known = [token for token in tokens if token is not None and token >= 0]
    lengths = (min(trials.prompt_tokens + n, longest - TRIAL_PADDING) for n in TRIAL_LENGTHS)
    texts = list(map(trials.text, lengths))
    if found := harmless_padding(trials.run, texts, ["right", "left"], known):
        rules.padding_side, rules.padding_token = found
        return
    rules.padding_side, rules.pads = "right", False
    cause = "in spite of its mask" if MASK in texts[0] else "as it takes no mask"
    info.notes.append(
        f"Padding changes this model's answers, {cause}. So a text is padded only to reach the "
        "least length in `shapes`, and only texts of one length share a batch."
    )


def _default_lengths(trials: Trials, longest: int, info: ExportInfo) -> dict[str, Range]:
    """A model that gives one answer for a text reads as much of it as its library does."""
    own = task_class(info.task).lengths or DEFAULT_LENGTHS
    least, most = own.min, min(longest, trials.rules.max_length or longest)
    if not trials.rules.pads:
        least = max(1, len(trials.tokenizer("")["input_ids"]))
    short = min(trials.prompt_tokens + max(TRIAL_LENGTHS), longest)
    first, second = (trials.run(trials.text(length))[0] for length in (short, short - 1))
    if first.shape != second.shape:  # It answers for each token, and a long text runs in windows.
        return {} if trials.rules.pads else {"sequence": _from(least, own).within(longest)}
    if most > LONGEST_DEFAULT:
        limit = "names no limit" if most == NO_LIMIT else f"takes up to {most:,} tokens"
        most = DEFAULT_LENGTHS.max
        info.notes.append(
            f"The model {limit}. Texts are cut to {most} tokens, unless `shapes` sets `sequence`."
        )
    lengths = _from(max(least, trials.prompt_tokens + 1), own.model_copy(update={"max": NO_LIMIT}))
    return {"sequence": lengths.within(most)}


def _from(least: int, lengths: Range) -> Range:
    return Range(min=least, opt=max(least, lengths.opt), max=lengths.max)
