"""What a tokenizer of transformers does, beyond what its saved files say."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtforge.core.errors import RunError
from trtforge.core.records.preprocessing import TextRules
from trtforge.core.tensors import Arrays
from trtforge.ingest.sources.padding import TRIAL_LENGTHS, harmless_padding

FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def text_rules(tokenizer: Any) -> TextRules:
    """Return its sides and its padding token, which may be defaults of its class."""
    tokens = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    return TextRules(
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        padding_token=next((token for token in tokens if token is not None), 0),
    )


def rules_for_graph(
    tokenizer: Any, inputs: Sequence[str], run: Callable[[Arrays], Arrays]
) -> TextRules | None:
    """Return the rules for a graph that came with no tokenizer, unless no token is for padding.

    One that pads on the left is overruled if only the right gives the answer to an unpadded text.
    """
    if tokenizer.pad_token_id is None:
        return None
    rules = text_rules(tokenizer)
    if rules.padding_side == "right":
        return rules
    options = {"return_attention_mask": True, "return_token_type_ids": True, "truncation": True}
    found = [tokenizer("one two three " * n, max_length=n, **options) for n in TRIAL_LENGTHS]
    if not found[0].keys() >= {*inputs}:
        return rules
    texts = [{name: np.array([each[name]], np.int64) for name in inputs} for each in found]
    with contextlib.suppress(RunError):  # A graph of one fixed length cannot be tried.
        if harmless := harmless_padding(
            lambda feed: list(run(feed).values()), texts, ["left", "right"], [rules.padding_token]
        ):
            rules.padding_side = harmless[0]
    return rules


def generation_rules(tokenizer: Any, has_encoder: bool) -> TextRules:
    """Return those, and how it opens a prompt and decodes an answer."""
    rules = text_rules(tokenizer)
    rules.cleans_up_spaces = _cleans_up_spaces(tokenizer)
    rules.first_token = None if has_encoder else tokenizer.bos_token
    return rules


def _cleans_up_spaces(tokenizer: Any) -> bool:
    """Where transformers knows `FORCED_CLEAN_UP`, it cleans up a BPE tokenizer only by that."""
    is_bpe = tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    is_skipped = is_bpe and not getattr(tokenizer, FORCED_CLEAN_UP, True)
    return bool(tokenizer.clean_up_tokenization_spaces) and not is_skipped
