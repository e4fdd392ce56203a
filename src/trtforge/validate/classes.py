"""A classifier's agreement with the reference and, where there are labels, its accuracy."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trtforge.config.limits import Limits
from trtforge.samples import Sample
from trtforge.tensors import Array
from trtforge.validate.findings import Accuracy, Change, ChangedSample, Score
from trtforge.validate.tally import Z95, Tally, wilson_interval
from trtforge.validate.ties import margins
from trtforge.validate.wording import beside, percent

CHANGED_SHOWN = 12
ENOUGH_IF_NONE_CHANGED = 100
# Changed predictions are rare, and grow in step with the error. Counting them with the error
# this many times larger, in both directions, estimates their rate from far more events.
MAGNIFIED = 4


class ClassCheck:
    def __init__(self, limits: Limits, typical: Sequence[Array]) -> None:
        """`typical` are some of the reference's scores, which show how far apart they lie."""
        self.limits, self.tally = limits, Tally(limits.min_agreement, both_ways=False)
        self.margins = margins((scores.ravel() for scores in typical), 0, limits)
        self.samples = self.same = self.same_or_tied = self.magnified_changes = 0
        self.hits: dict[int, Counter[tuple[bool, bool]]] = {1: Counter(), 5: Counter()}
        self.labelled = False
        self.changed: list[ChangedSample] = []

    def add(self, actual: Array, expected: Array, sample: Sample) -> None:
        """Count one sample."""
        ours = np.argsort(-actual.astype(np.float64).ravel(), kind="stable")
        scores = expected.astype(np.float64).ravel()
        theirs = np.argsort(-scores, kind="stable")
        self.same += ours[0] == theirs[0]
        if self.limits.min_likely_agreement:
            error = MAGNIFIED * (actual.astype(np.float64).ravel() - scores)
            self.magnified_changes += sum(
                np.argmax(scores + e) != theirs[0] for e in (error, -error)
            )
        gap = scores[theirs[0]] - scores[ours[0]]
        self.same_or_tied += gap <= self.margins.tie
        self.tally.add(ours[:1], theirs[:1], np.array([gap > self.margins.close]), str(sample))
        if ours[0] != theirs[0] and len(self.changed) < CHANGED_SHOWN:
            self.changed.append(
                ChangedSample(
                    index=sample.number,
                    name=sample.name,
                    place=sample.place,
                    label=sample.label,
                    reference=theirs[0],
                    actual=ours[0],
                )
            )
        self.labelled = sample.label is not None
        label = sample.label if self.labelled else theirs[0]
        for k, hits in self.hits.items():
            if scores.size > k:
                hits[label in theirs[:k], label in ours[:k]] += 1
        self.samples += 1

    def finish(self, accuracy: Accuracy) -> None:
        """Add the figures, and what is wrong with them."""
        count, least = self.samples, self.limits.min_agreement
        accuracy.changed = self.changed
        accuracy.agreement = float(self.same / count)
        accuracy.agreement_with_ties = agreement = float(self.same_or_tied / count)
        if agreement < least:
            shown, limit = beside(agreement, least, percent=True)
            accuracy.problems.append(
                f"The top class agrees with the reference in {percent(accuracy.agreement)} of "
                f"samples, or {shown} with ties, and needs {limit}."
            )
        elif problem := self.tally.problem():
            accuracy.problems.append(f"The top class {problem}.")
        likely = 1 - self.magnified_changes / (2 * MAGNIFIED * count)
        if likely < self.limits.min_likely_agreement and agreement >= least:
            accuracy.problems.append(
                f"On more samples the top class would agree in about {likely:.1%}, which leaves "
                f"no margin over {least:.1%}."
            )
        low, high = wilson_interval(self.same_or_tied, count)
        if low < least <= high and (agreement < 1 or count < ENOUGH_IF_NONE_CHANGED):
            accuracy.undecided.append("min_agreement")
        changes = {k: paired_change(hits) for k, hits in self.hits.items() if hits}
        accuracy.scores |= {f"top{k}": _as_score(change) for k, change in changes.items()}
        if self.labelled:
            accuracy.top1, accuracy.top5 = changes.get(1), changes.get(5)
        for k, change, most in (
            (1, accuracy.top1, self.limits.max_top1_drop),
            (5, accuracy.top5, self.limits.max_top5_drop),
        ):
            if change is None or most is None:
                continue
            if -change.change > most + 1e-9:
                accuracy.problems.append(
                    f"Top-{k} accuracy drops by {beside(-change.change, most)[0]} points, from "
                    f"{percent(change.reference / 100)}, and the limit is {most:g}."
                )
            if change.interval[0] < -most <= change.interval[1]:
                accuracy.undecided.append(f"max_top{k}_drop")


def _as_score(change: Change) -> Score:
    return Score(
        value=change.actual / 100,
        reference=change.reference / 100,
        loss=0.0 - change.change / 100,
        interval=(-change.interval[1] / 100, -change.interval[0] / 100),
    )


def paired_change(hits: Counter[tuple[bool, bool]]) -> Change:
    """Agresti and Min's interval, which adds half a sample to each cell of the paired table."""
    count, both, lost, won = hits.total(), hits[True, True], hits[True, False], hits[False, True]
    centre = 100 * (won - lost) / (count + 2)
    reach = 100 * Z95 * math.sqrt(won + lost + 1 - (won - lost) ** 2 / (count + 2)) / (count + 2)
    return Change(
        reference=100 * (both + lost) / count,
        actual=100 * (both + won) / count,
        change=100 * (won - lost) / count,
        interval=(centre - reach, centre + reach),
    )
