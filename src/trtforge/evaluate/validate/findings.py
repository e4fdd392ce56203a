"""What a comparison measured, and what it found wrong."""

from typing import Literal

from pydantic import BaseModel, Field

Piece = tuple[Literal["same", "lost", "new"], str]


class OutputAccuracy(BaseModel):
    """The errors, or the agreement, of one output."""

    relative_error: float | None = None
    worst_sample: int | None = None
    """Its place in the user's data, from 0."""
    worst_sample_name: str | None = None
    worst_sample_error: float | None = None
    worst_channel_error: float | None = None
    worst_element_error: float | None = None
    min_cosine: float | None = None
    agreement: float | None = None
    """For an integer or boolean output: the share of elements that match or are tied."""
    strict_agreement: float | None = None
    """The same, with a tie as a miss."""


class Change(BaseModel):
    """Top-k accuracy in percent, with a 95% paired interval on the change in points."""

    reference: float
    actual: float
    change: float
    interval: tuple[float, float]


class ChangedSample(BaseModel):
    """A sample whose top class is not the reference's."""

    index: int
    """Its place in the user's data, from 0."""
    name: str
    place: str = ""
    label: int | None
    reference: int
    actual: int
    thumbnail: str | None = None


class Score(BaseModel):
    """One score of an engine, beside the reference's."""

    value: float | None = None
    """None where the outputs were too broken to have one."""
    reference: float
    loss: float | None = None
    """By how much it is worse than the reference's."""
    interval: tuple[float, float] | None = None
    """A 95% paired interval on the loss."""
    lower_is_better: bool = False
    is_agreement: bool = False
    """Whether the reference's answers stood in for labels, which makes its own score perfect."""

    def heading(self, name: str) -> str:
        """The score's name, in words that do not pass agreement off as accuracy."""
        if not self.is_agreement:
            return name
        return f"Disagreement by {name}" if self.lower_is_better else f"Agreement by {name}"


class GpuDecoding(BaseModel):
    """The engine's answers from JPEG files that the GPU decoded, against the reference's."""

    passed: bool
    reason: str | None = None
    kernels_passed: bool | None = None
    """Whether the GPU's resizing and postprocessing gave what the CPU's do. None for no check."""
    samples: int = 0
    agreement: float | None = None
    scores: dict[str, Score] = {}


class ChangedAnswer(BaseModel):
    """An item whose answer is not the reference's, as the page shows it."""

    index: int
    """Its place in the user's data, from 0."""
    name: str
    place: str = ""
    diff: list[Piece] = []
    pictures: list[str] = []
    """The reference's and the engine's, as JPEG files in base 64."""
    difference: str | None = None
    """Another such picture, of what changed."""
    counts: dict[str, int] = {}
    """Boxes that are `lost`, `new`, `moved`, `relabelled` or the `same`; or changed `pixels`."""
    total: int = 0
    """The boxes or pixels that were compared."""


class DecisionCounts(BaseModel):
    """How many of the decisions in a model's answers an engine changed."""

    unit: str
    total: int
    changed: int
    ties: int
    """Those of the changed ones in which the reference was on the edge."""

    def __str__(self) -> str:
        changed = f"{self.changed:,} of {self.total:,} changed"
        return f"Among {self.unit}, {changed}, and {self.ties:,} of those were ties."


class Accuracy(BaseModel):
    """All that comparing an engine with the reference showed."""

    samples: int = 0
    relative_error: float | None = None
    """The largest over the outputs."""
    outputs: dict[str, OutputAccuracy] = {}
    agreement: float | None = None
    """The share of samples whose top class is the reference's, or a task's score against it."""
    agreement_with_ties: float | None = None
    decisions: DecisionCounts | None = None
    choices: DecisionCounts | None = None
    """Set where the errors are measured from what the reference makes of the engine's choices."""
    top1: Change | None = None
    top5: Change | None = None
    metric: float | None = None
    reference_metric: float | None = None
    changed: list[ChangedSample] = []
    scores: dict[str, Score] = {}
    changed_answers: list[ChangedAnswer] = []
    """The worst few, of `changed_count`."""
    changed_count: int = 0
    answer_count: int = 0
    """The answers that were compared: one for each item, or for each group of items."""
    problems: list[str] = []
    small_excesses: dict[str, str] = Field(default={}, exclude=True)
    """Those of the problems that evidence may overrule, each with its output."""
    overruled: list[str] = []
    """Errors past their limits, which the scores showed to do no harm."""
    model_faults: list[str] = []
    """Floors and ceilings that the reference itself misses, or that it scores near chance."""
    inconsistent: bool = False
    fails_at_an_end: bool = False
    """A problem showed at the min or max shape."""
    other_shapes: dict[str, dict[str, OutputAccuracy]] = {}
    """What `outputs` has, for each further set of samples: `min` and `max`, say."""
    undecided: list[str] = []
    """The budgets for which there are too few samples."""

    def absorb(self, other: "Accuracy") -> None:
        """Add what was found of other outputs."""
        self.outputs = self.outputs | other.outputs if other.outputs else {}
        self.problems += other.problems
        errors = [each.relative_error or 0.0 for each in self.outputs.values()]
        self.relative_error = None if self.broken else max(errors)

    def forget_samples(self) -> None:
        """Drop all that shows a sample. One that has a place is a text, which was its own name."""
        for sample in self.changed:
            sample.name, sample.thumbnail = sample.place or sample.name, None
        for answer in self.changed_answers:
            answer.name, answer.diff, answer.pictures = answer.place or answer.name, [], []
            answer.difference = None

    def mark_unlabelled(self) -> None:
        """Mark the scores that only measure agreement. A perplexity or a user's metric is more."""
        for name, score in self.scores.items():
            is_perfect = score.reference == 0 or not score.lower_is_better
            score.is_agreement = is_perfect and name != "metric"

    @property
    def any_agreement(self) -> float | None:
        """That of the top class or, with none, of the worst discrete output. A tie is a miss."""
        shares = (
            each.agreement if each.strict_agreement is None else each.strict_agreement
            for each in self.outputs.values()
        )
        chosen = [1 - self.choices.changed / max(1, self.choices.total)] if self.choices else []
        own = min((share for share in (*shares, *chosen) if share is not None), default=None)
        return own if self.agreement is None else self.agreement

    @property
    def broken(self) -> bool:
        """An output was missing, misshapen or non-finite, so its error has no size."""
        unmeasured = (
            o.relative_error is None and o.agreement is None for o in self.outputs.values()
        )
        return not self.outputs or any(unmeasured)
