"""The rule for a pass.

Every value that a caller can get is either within its error limit, or shown not to change answers.
Answers are compared decision by decision, in both directions, and a change is excused only where
the reference itself was on the edge. Scores stand in for tensors only where they are evidence.

Other modules measure. This one says what the measurements allow.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtforge.core.config.limits import ERRORS, HALF_WRONG, Limits, ScoreLimits, Tolerance
from trtforge.core.tensors import Array, is_fill, without_offset
from trtforge.evaluate.validate.findings import Accuracy, DecisionCounts, Score
from trtforge.evaluate.validate.intervals import wilson_interval
from trtforge.evaluate.validate.wording import ONLY_AGREEMENT, beside, disagreement, percent
from trtforge.tasks.decisions import MOVED, NOTHING, Decisions
from trtforge.tasks.task import Scale

# Scores this close, as a share of their size, are tied however coarse the precision is.
WIDEST_TIE = 1e-2
# A rounding inside a graph is on the edge within this share of a step.
WIDEST_ROUNDING_TIE = 0.1
# No more than this share of all decisions may change, even as ties.
MOST_CHANGED = 0.25
# One class may disagree this many times as often as the whole may.
CLASS_SLACK = 4
FEW_MISSES = 3
OBJECT_VALUES = 8  # So many decisions of one class in one sample are an object, and not a speck.
# Evidence can overrule an error of up to this many times its limit.
OVERRULED = 5
LEAST_ITEMS, LEAST_DECISIONS, LEAST_SCORE = 5, 50, 0.05
# Evidence about one shape covers another whose error is at most this many times as large.
LIKE_ERROR = 3
FP32_ROUNDING = 4 * float(np.finfo(np.float32).eps)
ROUNDING = 1e-9


# Which changes are excused.


@dataclass(frozen=True)
class Margins:
    """Gaps between the reference's scores, by what a changed decision across them means."""

    tie: float
    """Up to here the reference was on the edge, and the change is excused."""
    close: float
    """Up to here the precision's own error explains it, so it says nothing about its class."""
    clear: float
    """Past here no error within the limits could cause it, so one case is a fault."""


def margins(scores: Iterable[Array], axis: int | None, limits: Limits) -> Margins:
    """From a typical sample. Scores compete along `axis`, or with no axis each with zero."""
    sizes, reaches, levels = [], [], []
    for each in scores:
        values = np.ma.masked_where(is_fill(each), each.astype(np.float64))
        if not values.count():
            continue
        apart = values if axis is None else values - values.mean(axis, keepdims=True)
        levels.append(float(np.sqrt((values**2).mean())))
        sizes.append(float(without_offset(levels[-1], np.sqrt((apart**2).mean()))))
        reaches.append(float(abs(apart).max()))
    size, reach, level = (statistics.median(each or [0]) for each in (sizes, reaches, levels))
    tie = max(min(limits.relative_error, WIDEST_TIE) * size, FP32_ROUNDING * level)
    close = max(tie, limits.relative_error * size)
    # Two scores may each be off by the limit for one value.
    clear = (1 if axis is None else 2) * limits.worst_element_error * max(reach, size)
    return Margins(tie, close, max(clear, 2 * close))


def margins_of(typical: Sequence[Decisions], limits: Limits) -> Margins:
    """From the decisions of some typical items."""
    if scores := [each.scores for each in typical if each.scores is not None]:
        return margins(scores, typical[0].axis, limits)
    # A logit's small error is a large one in a probability near a half, and evidence may allow it.
    clear = max(limits.worst_element_error, widened(limits).worst_element_error / 2)
    return replace(margins([np.ones(1)], None, limits), clear=clear)


def noise_share(limits: Limits) -> float:
    """The noise under which a reference must be steady, as a share of its input's spread."""
    return min(limits.relative_error, WIDEST_TIE)


def are_steady(under_noise: Iterable[Decisions], margins: Margins) -> bool:
    """Whether no draw of that noise made the reference change a decision that it was sure of."""
    return not any((d.gaps[d.expected != d.actual] > margins.clear).any() for d in under_noise)


class Changes:
    """Counts the decisions that an engine changed, and says whether they allow a pass."""

    def __init__(
        self,
        margins: Margins,
        least: float,
        unit: str,
        class_name: Callable[[int], str] | None = str,
        both_ways: bool = True,
    ) -> None:
        """`least` is the share of decisions that must agree, and `unit` is what messages call them.

        With a `class_name`, each class is judged too, so that a common one cannot outvote a rare
        one. With `both_ways`, a class that appears wrongly counts as much as one that is lost.
        """
        self.margins, self.least, self.unit, self.class_name = margins, least, unit, class_name
        self.total = self.changed = self.unexcused = 0
        self.clear: dict[str, Counter[str]] = {}
        """For each sample, the kinds of its changes that were no close call."""
        self._least_in_class = max(1 - CLASS_SLACK * (1 - least), min(least, 0.5))
        # For the reference's classes, then the engine's: how often each occurs, and is missed.
        self._classes = [(Counter[int](), Counter[int]()) for _ in range(1 + both_ways)]
        self._in_one_sample: str | None = None
        # For each of the reference's classes: the samples that have it, and those that keep it.
        self._had, self._kept = Counter[int](), set[int]()

    def add(self, expected: Array, actual: Array, gaps: Array, sample: str) -> float:
        """Count one sample's decisions, and return the share that agrees or is excused."""
        gaps = np.where(expected == actual, -np.inf, gaps)
        unexcused, clear = ~(gaps <= self.margins.tie), gaps > self.margins.clear
        self.total += gaps.size
        self.changed += int(np.sum(expected != actual))
        self.unexcused += int(unexcused.sum())
        if clear.any():
            self.clear.setdefault(sample, Counter()).update(_kinds(expected[clear], actual[clear]))
        if self.class_name:
            self._count_classes((expected, actual), ~(gaps <= self.margins.close), sample)
            self._had.update(_counted(expected).keys())
            self._kept.update(_counted(expected[~unexcused]))
        return 1 - float(unexcused.mean()) if gaps.size else 1.0

    def doubt(self, is_steady: Callable[[str], bool]) -> None:
        """A change is no fault by itself in a sample on which the reference is not steady.

        It still counts among the changes that are no ties. One steady sample settles the verdict,
        so those after it are not tried.
        """
        while self.clear and not is_steady(first := next(iter(self.clear))):
            del self.clear[first]

    @property
    def agreement(self) -> float:
        """The share of decisions that are the reference's, or are excused."""
        return 1 - self.unexcused / max(1, self.total)

    @property
    def strict_agreement(self) -> float:
        """The share that are the reference's."""
        return 1 - self.changed / max(1, self.total)

    @property
    def counts(self) -> DecisionCounts:
        """The figures for the report."""
        ties = self.changed - self.unexcused
        return DecisionCounts(unit=self.unit, total=self.total, changed=self.changed, ties=ties)

    def problem(self, most_changed: float = MOST_CHANGED, are_few: bool = False) -> str | None:
        """Why the changes allow no pass, as the end of a sentence about the answer.

        Samples that `are_few` can only refute a share, so its interval's upper end counts.
        """
        agreeing = self.total - self.unexcused
        best = wilson_interval(agreeing, self.total)[1] if are_few and self.total else 0
        agrees = f"agrees with the reference in {percent(self.strict_agreement)} of {self.unit}"
        if max(self.agreement, best) < self.least - ROUNDING:
            shown, limit = beside(self.agreement, self.least, percent=True)
            return f"{agrees}, or {shown} with ties, and needs {limit}"
        if problem := next(self._class_problems(), self._in_one_sample):
            return problem
        if self.clear:
            counts, first = sum(self.clear.values(), Counter[str]()), next(iter(self.clear))
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
            return f"has changes that were no close call ({kinds}), the first in {first}"
        if self.changed > max(1, max(most_changed, 1 - self.least) * self.total):
            return f"{agrees}. Ties excuse no more than {most_changed:.0%}"
        return None

    def _count_classes(self, sides: Sequence[Array], missed: Array, sample: str) -> None:
        for side, (all_occurs, all_misses) in enumerate(self._classes):
            occurs, misses = _counted(sides[side]), _counted(sides[side][missed])
            all_occurs.update(occurs)
            all_misses.update(misses)
            for number, count in misses.items():
                most = max(0.5, 1 - self._least_in_class) * occurs[number]
                if count >= OBJECT_VALUES and count > most and not self._in_one_sample:
                    self._in_one_sample = f"{self._said(side, number, count, occurs)} in {sample}"

    def _class_problems(self) -> Iterator[str]:
        for side, (occurs, misses) in enumerate(self._classes):
            for number, count in misses.most_common():
                best = wilson_interval(occurs[number] - count, occurs[number])[1]
                if count > FEW_MISSES and best < self._least_in_class:
                    yield self._said(side, number, count, occurs)
        for number, samples in self._had.items():
            if samples > FEW_MISSES and number not in self._kept:
                occurs = self._classes[0][0]
                yield self._said(0, number, occurs[number], occurs)

    def _said(self, side: int, number: int, misses: int, occurs: Mapping[int, int]) -> str:
        name, count = (self.class_name or str)(number), occurs[number]
        if side == 0:
            return f"loses {misses:,} of the reference's {count:,} values of class {name}"
        return f"gives class {name} wrongly in {misses:,} of its {count:,} cases"


def _counted(classes: Array) -> dict[int, int]:
    distinct, counts = np.unique(classes[classes >= 0], return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _kinds(expected: Array, actual: Array) -> Counter[str]:
    conditions = [actual == NOTHING, expected == NOTHING, actual == MOVED]
    return Counter(np.select(conditions, ["lost", "invented", "moved"], "relabelled").tolist())


def least_agreement(tolerance: Tolerance, slack: float, first_score: str) -> float:
    """How far a task's answers must agree with the reference's."""
    limits = tolerance.default
    if "min_agreement" in limits.asked:
        return limits.min_agreement
    # A user who allows a loss allows as much of a change.
    allowed = tolerance.scores.get(first_score, ScoreLimits()).max_loss or 0
    return 1 - max(slack * (1 - limits.min_agreement), allowed)


# Which losses are allowed.


def holds(loss: float, least_loss: float, most: float, all_tied: bool) -> bool:
    """Whether a loss is within a limit.

    `all_tied` says that the limit is a default, and that every change was excused. It then holds
    also where the items are too few to show otherwise: `least_loss` is its interval's lower end.
    """
    return loss <= most + ROUNDING or (all_tied and least_loss <= most + ROUNDING)


def loss_problems(
    name: str, score: Score, most: float, accuracy: Accuracy, all_tied: bool = False
) -> list[str]:
    """What is wrong with a score's loss. Where the items are too few, `accuracy` says so."""
    if score.interval and score.interval[0] <= most < score.interval[1]:
        accuracy.undecided.append(f"scores.{name}.max_loss")
    if score.loss is None:
        return [] if accuracy.broken else [f"{name} is no number for these outputs."]
    least = score.interval[0] if score.interval else score.loss
    if holds(score.loss, least, most, all_tied):
        return []
    if score.is_agreement:
        return [disagreement(name, score.loss, most, score.lower_is_better)]
    loss, limit = beside(score.loss, most)
    way = "drop" if (score.value or 0) < score.reference else "rise"
    return [f"{name} {way}s by {loss}, from {score.reference:.4g}, and may {way} by {limit}."]


def asked_problems(limits: Mapping[str, ScoreLimits], accuracy: Accuracy) -> list[str]:
    """What is wrong by the user's limits. A floor that the reference misses is no cell's fault."""
    problems = []
    for name, own in limits.items():
        if (score := accuracy.scores.get(name)) is None:
            continue
        if own.max_loss is not None:
            problems += loss_problems(name, score, own.max_loss, accuracy)
        for key, sign in (("at_least", 1), ("at_most", -1)):
            if (bound := getattr(own, key)) is None:
                continue
            if sign * (bound - score.reference) > ROUNDING:
                shown, limit = beside(score.reference, bound)
                accuracy.model_faults.append(
                    f"The model is at fault, not its engine: the reference's {name} is {shown}, "
                    f"and scores.{name}.{key} is {limit}. Check the model, its data and its labels."
                )
            elif score.value is not None and sign * (bound - score.value) > ROUNDING:
                shown, limit = beside(score.value, bound)
                own_score = f"The reference's is {score.reference:.4g}."
                problems.append(
                    f"Its {name} is {shown}, and scores.{name}.{key} is {limit}. "
                    + (ONLY_AGREEMENT if score.is_agreement else own_score)
                )
    return problems


def has_own_floor(limits: Mapping[str, ScoreLimits]) -> bool:
    """Whether the user says what the model must score, which replaces the check against chance."""
    return any(own.at_least is not None or own.at_most is not None for own in limits.values())


# When scores stand in for tensors.


def widened(limits: Limits) -> Limits:
    """The errors that no evidence can excuse. A limit that the user set stays as it is."""
    own = {key: getattr(limits, key) for key in ERRORS if key not in limits.asked}
    wide = {key: max(limit, min(OVERRULED * limit, HALF_WRONG)) for key, limit in own.items()}
    return limits.model_copy(update=wide)


def are_enough(items: int, decisions: int) -> bool:
    """Whether so many could have shown that answers change."""
    return items >= LEAST_ITEMS and decisions >= LEAST_DECISIONS


def are_evidence(scores: Mapping[str, Score], scales: Mapping[str, Scale]) -> bool:
    """Whether the reference scores something, and no loss needed an excuse to be allowed."""
    for name, score in scores.items():
        scale = scales[name]
        earned = 1 - score.reference if scale.lower_is_better else score.reference
        if score.loss is None or (scale.is_fraction and earned < LEAST_SCORE):
            return False
        if scale.max_loss is not None and score.loss > scale.max_loss + ROUNDING:
            return False
    return bool(scores)


def overrule(accuracy: Accuracy, vouched_for: Callable[[str], bool]) -> None:
    """Drop the errors of the outputs that evidence vouches for, if nothing else is wrong."""
    excesses = accuracy.small_excesses
    if {*accuracy.problems} <= {*excesses} and all(map(vouched_for, {*excesses.values()})):
        accuracy.overruled, accuracy.problems = accuracy.problems, []


def covers(scored: Accuracy, other: Accuracy, vouched: Collection[str], piece: str) -> bool:
    """Whether evidence from the shape that was scored also covers an error at another."""
    output = piece.split("#")[0]
    own = [found for name, found in scored.outputs.items() if name.split("#")[0] == output]
    return output in vouched and all(
        (getattr(other.outputs[piece], key) or 0)
        <= LIKE_ERROR * max(getattr(found, key) or 0 for found in own)
        for key in ERRORS[:2]
    )
