"""What a search tried, and what it chose."""

from typing import Literal

from pydantic import BaseModel

from trtforge.core.config.recipe import Recipe

Fate = Literal["chosen", "slower", "within noise", "inaccurate", "unsupported", "out of time"]


class Trial(BaseModel):
    """One recipe that a search tried, and what became of it."""

    recipe: Recipe
    fate: Fate = "slower"
    reason: str = ""
    relative_error: float | None = None
    latency_ms: float | None = None
    """The 10th percentile of a short run, or its median in older results."""
    alternated_ms: float | None = None
    """For a finalist, the median over rounds in which the finalists took turns."""
    seconds: float = 0.0


class Search(BaseModel):
    """The recipe that a search chose, with all of its trials."""

    recipe: Recipe
    trials: list[Trial] = []
    """Empty where `params.yaml` gave the recipe."""
    cut_short: bool = False
    """The time ran out before every recipe worth trying was tried."""
