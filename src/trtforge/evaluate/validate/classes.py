"""A classifier's agreement with the reference and, where there are labels, its accuracy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trtforge.core.config.limits import Limits
from trtforge.core.samples import Sample
from trtforge.core.tensors import Array
from trtforge.evaluate.validate.findings import Accuracy, Change, ChangedSample, Score
from trtforge.evaluate.validate.intervals import paired_change, wilson_interval
from trtforge.evaluate.validate.rule import Changes, holds, margins
from trtforge.evaluate.validate.wording import beside, percent

CHANGED_SHOWN = 12
ENOUGH_IF_NONE_CHANGED = 100
# Changed predictions are rare, and grow in step with the error. Counting them with the error
# this many times larger, in both directions, estimates their rate from far more events.
MAGNIFIED = 4


class ClassCheck:
    """Compares each sample's top class with the reference's, and with its label."""

    def __init__(self, limits: Limits, typical: Sequence[Array]) -> None:
        """`typical` are some of the reference's scores, which show how far apart they lie."""
        gaps = margins((scores.ravel() for scores in typical), 0, limits)
        self.changes = Changes(gaps, limits.min_agreement, "the samples", both_ways=False)
        self.limits, self.magnified_changes = limits, 0
        self.hits: dict[int, Counter[tuple[bool, bool]]] = {1: Counter(), 5: Counter()}
        self.labelled = False
        self.changed: list[ChangedSample] = []

    def add(
        self, actual: Array, expected: Array, sample: Sample, replayed: Array | None = None
    ) -> None:
        """Count one sample. `replayed` is the reference's scores after ties inside the graph."""
        ours = np.argsort(-actual.astype(np.float64).ravel(), kind="stable")
        scores = expected.astype(np.float64).ravel()
        theirs = np.argsort(-scores, kind="stable")
        if self.limits.min_likely_agreement:
            error = MAGNIFIED * (actual.astype(np.float64).ravel() - scores)
            self.magnified_changes += sum(
                np.argmax(scores + e) != theirs[0] for e in (error, -error)
            )
        after = scores if replayed is None else replayed.astype(np.float64).ravel()
        gap = after[[np.argsort(-after, kind="stable")[0]]] - after[ours[:1]]
        self.changes.add(theirs[:1], ours[:1], gap, str(sample))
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

    def finish(self, accuracy: Accuracy) -> None:
        """Add the figures, and what is wrong with them."""
        count, least = self.changes.total, self.limits.min_agreement
        accuracy.changed, accuracy.agreement = self.changed, self.changes.strict_agreement
        accuracy.agreement_with_ties = agreement = self.changes.agreement
        accuracy.decisions = self.changes.counts
        if problem := self.changes.problem():
            accuracy.problems.append(f"The top class {problem}.")
        likely = 1 - self.magnified_changes / (2 * MAGNIFIED * count)
        if likely < self.limits.min_likely_agreement and agreement >= least:
            accuracy.problems.append(
                f"On more samples the top class would agree in about {likely:.1%}, which leaves "
                f"no margin over {least:.1%}."
            )
        low, high = wilson_interval(count - self.changes.unexcused, count)
        if low < least <= high and (agreement < 1 or count < ENOUGH_IF_NONE_CHANGED):
            accuracy.undecided.append("min_agreement")
        changes = {k: paired_change(hits) for k, hits in self.hits.items() if hits}
        accuracy.scores |= {f"top{k}": _as_score(change) for k, change in changes.items()}
        if self.labelled:
            accuracy.top1, accuracy.top5 = changes.get(1), changes.get(5)
        else:
            accuracy.mark_unlabelled()
        for k, change, most in (
            (1, accuracy.top1, self.limits.max_top1_drop),
            (5, accuracy.top5, self.limits.max_top5_drop),
        ):
            if change is None or most is None:
                continue
            all_tied = not self.changes.unexcused and f"max_top{k}_drop" not in self.limits.asked
            if not holds(-change.change, -change.interval[1], most, all_tied):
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
