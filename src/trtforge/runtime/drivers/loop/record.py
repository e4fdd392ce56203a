"""The record of a model's loop, and the names of the tensors in it."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from trtforge.core.tensors import Array, Shape

# What a caller gives and gets.
IDS, MASK, TOKENS = "input_ids", "attention_mask", "tokens"
# For validation: the reference's tokens, and what the model makes of each step when fed those.
FORCED, LOGITS, CHOICES = "forced", "logits", "choices"

SLOTS = "step/slots"
"""The places in the cache of the tokens that this step reads."""
HISTORY = "step/history"
"""Each row's prompt and answer. A step fills the next place, unless that holds a token already."""
PADS = "step/pads"
"""How many places each row's prompt leaves empty at the start."""
BACK = "step/back"
"""The tokens whose logits are wanted, counted back from the last."""
STEP_LOGITS, SCORES, CHOICE = "step/logits", "step/scores", "step/choice"
"""The model's own logits; those after the generation settings; and the best of those."""

NO_TOKEN = -1
BUCKETS = 256


def following(name: str) -> str:
    """The output of a step that the next step takes as this input."""
    return f"{name}/next"


class Loop(BaseModel):
    """The lengths, the special tokens and the caches of a model that generates."""

    prompt: int
    """The places before the answer's first token."""
    output: int
    """The most tokens in an answer."""
    places: int
    """The length of the cache."""
    vocabulary: int
    start_token: int | None = None
    """Where an encoder reads the item, this token is the whole prompt."""
    end_tokens: list[int]
    caches: dict[str, Shape]
    """The shape of each, for one sample."""
    encoded: dict[str, Shape] = {}
    """What the encoder makes once, for every step to read."""

    @property
    def state(self) -> list[str]:
        """What each step hands to the next."""
        return [SLOTS, HISTORY, *self.caches]

    @property
    def buckets(self) -> int:
        """Logits are too many to store, so validation keeps the largest in each of so many sets."""
        return min(BUCKETS, self.vocabulary)


def answer_length(tokens: Array, end_tokens: Sequence[int]) -> int:
    """How many of a row's tokens are its answer, with the one that ends it."""
    ends = np.flatnonzero(np.isin(tokens, end_tokens))
    return int(ends[0]) + 1 if ends.size else len(tokens)
