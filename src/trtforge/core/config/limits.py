"""The limits that validation applies."""

from collections.abc import Callable
from typing import Self

from pydantic import BaseModel, Field, model_validator

from trtforge.core.config.fields import NotNegative, Section

# A sample, channel or element that is half wrong is wrong at any precision.
HALF_WRONG = 0.5
ERRORS = ("relative_error", "worst_sample_error", "worst_channel_error", "worst_element_error")


class Limits(BaseModel):
    """How far one output may be from the reference."""

    relative_error: float
    worst_sample_error: float
    worst_channel_error: float
    worst_element_error: float
    min_agreement: float
    min_cosine: float | None = None
    max_top1_drop: float = 1.0
    max_top5_drop: float | None = None
    max_metric_drop: float = 0.01
    min_likely_agreement: float = Field(default=0, exclude=True)
    """For searches, whose few samples would often pass `min_agreement` by luck."""
    asked: list[str] = []
    """The limits that the user set, which no score overrules."""


class ScoreLimits(Section):
    """The user's limits on one score."""

    at_least: float | None = None
    at_most: float | None = None
    max_loss: NotNegative | None = None
    """Against the reference's score."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most, so no score could meet both")
        return self


class Tolerance(BaseModel):
    """The limits for one model at one precision."""

    default: Limits
    outputs: dict[str, Limits] = {}
    scores: dict[str, ScoreLimits] = {}
    by_recipe: dict[str, "Tolerance"] = {}
    """For `auto`: the limits for each precision that its engine may turn out to have."""

    def for_recipe(self, precision: str) -> "Tolerance":
        """The limits for the engine that a search made."""
        return self.by_recipe.get(precision, self)

    def with_limits(self, change: Callable[[Limits], Limits]) -> Self:
        """The same, with every output's limits changed."""
        outputs = {name: change(own) for name, own in self.outputs.items()}
        return self.model_copy(update={"default": change(self.default), "outputs": outputs})

    def of(self, output: str) -> Limits:
        """One output's limits."""
        return self.outputs.get(output) or self.outputs.get(output.split("#")[0], self.default)
