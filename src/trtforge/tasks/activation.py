"""Whether a model's scores are logits or probabilities, which is decided once for all items."""

from collections.abc import Iterable
from typing import Annotated, Literal

import numpy as np

from trtforge.core.config.fields import AnyCase
from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array
from trtforge.tasks.task import TaskMetadata, TaskOptions

SUM_ERROR = 1e-2  # Probabilities in 16 bits sum to 1 no closer than this.
RANGE_ERROR = 1e-5


class ScoreOptions(TaskOptions):
    """The user's word on what the model's scores are."""

    scores: Annotated[Literal["logits", "probabilities"], AnyCase] | None = None


class ScoreMetadata(TaskMetadata):
    """What the model's source, or else the samples, showed of its scores."""

    logits: bool | None = None
    """Whether they need a softmax or a sigmoid. Bundles of earlier releases do not say."""


def are_in_unit_range(scores: Array) -> bool:
    """Whether every score could be a probability."""
    return not ((scores < -RANGE_ERROR) | (scores > 1 + RANGE_ERROR)).any()


def are_logits(
    options: ScoreOptions, stated: bool | None, scores: Iterable[Array], compete: bool
) -> bool:
    """Decide by the user's key, then by what the source stated, then by every sample's scores.

    Scores that `compete` along their last axis must also sum to 1 to be probabilities.
    """
    if options.scores:
        return options.scores == "logits"
    if stated is not None:
        return stated
    sum_to_one = True
    for each in scores:
        if not are_in_unit_range(each):
            return True
        sum_to_one &= bool((abs(each.sum(-1, dtype=np.float64) - 1) < SUM_ERROR).all())
    if compete and not sum_to_one:
        raise TrtforgeError(
            "the model's scores all lie between 0 and 1, but do not sum to 1, so they could be "
            "probabilities or logits.",
            "Set `postprocess: {scores: probabilities}` to serve them as they are, or "
            "`postprocess: {scores: logits}` for a softmax. If an item can have several classes, "
            "set `task: multi-label-classification`.",
        )
    return False
