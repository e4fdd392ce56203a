"""A task's answers from an engine and from the reference, and their scores."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from trtforge.core.samples import Sample, SampleSet, Spool, by_item
from trtforge.core.tensors import is_float
from trtforge.evaluate.validate.changes import changed_answer
from trtforge.evaluate.validate.findings import ChangedAnswer, Score
from trtforge.tasks.task import Answer, Task

SHOWN = 6
RESAMPLES = 1000
# Tallies that cannot be stacked are summed one by one, so they are resampled less often.
SLOW_RESAMPLES, SLOW_TALLIES, FEWEST_RESAMPLES = 200, 100_000, 40
LARGEST = 1e4


@dataclass
class Scored:
    """A task's scores for one engine, and the answers that changed."""

    scores: dict[str, Score] = field(default_factory=dict)
    disagreement: float | None = None
    """How far the first score falls, with the reference's answers as the labels."""
    least_disagreement: float = 0
    """The lower end of its 95% interval, where it is over `score_answers`'s `allowed`."""
    items: int = 0
    changed_count: int = 0
    changed: list[ChangedAnswer] = field(default_factory=list)
    groups: int = 0


def answers(task: Task, outputs: Iterable[Sample]) -> Iterator[tuple[Sample, Answer]]:
    """Each item's first window and its answer. Values that are not finite fail a cell anyway."""
    for windows in by_item(outputs):
        finite = [
            {
                name: np.nan_to_num(a, posinf=LARGEST, neginf=-LARGEST) if is_float(a.dtype) else a
                for name, a in window.arrays.items()
            }
            for window in windows
        ]
        yield windows[0].holding({}), task.decode(finite, [window.about for window in windows])


def score_answers(
    task: Task,
    actual: Iterable[Sample],
    expected: Iterable[Sample],
    inputs: SampleSet,
    allowed: float = 1,
) -> Scored:
    """Against the labels or, with none, against the reference's answers.

    A disagreement gets an interval, which is slow to find, only if it is over `allowed`.
    """
    ours, theirs = Spool(answers(task, actual)), Spool(answers(task, expected))
    own = task.as_labels(lambda: (answer for _, answer in theirs))
    rows = enumerate(zip(ours, theirs, own, strict=True))
    tallies: tuple[list[Any], ...] = [], [], []
    distances = []
    for _, members in groupby(rows, lambda row: row[1][0][0].group or row[0]):
        places, found = [], []
        for place, ((sample, answer), (_, wanted), as_label) in members:
            agreeing = task.tally(answer, as_label)
            if sample.label is None:
                found.append((agreeing, task.tally(wanted, as_label), agreeing))
            else:
                found.append((*(task.tally(a, sample.label) for a in (answer, wanted)), agreeing))
            places.append(place)
        for kept, each in zip(tallies, zip(*found, strict=True), strict=True):
            kept.append(task.merge(each))
        if distance := _disagreement(task, tallies[2][-1:]):
            distances.append((distance, places))
    worst = [places for _, places in heapq.nlargest(SHOWN, distances)]
    wanted_windows = {ours[place][0].number for places in worst for place in places}
    windows = (
        {w[0].number: w[0] for w in by_item(inputs) if w[0].number in wanted_windows}
        if worst
        else {}
    )
    changed = [
        changed_answer(
            task,
            [windows[ours[place][0].number] for place in places],
            *([side[place][1] for place in places] for side in (theirs, ours)),
        )
        for places in worst
    ]
    scores = _paired(task, *map(_stacked, tallies[:2]))
    lost = _disagreement(task, tallies[2])
    least = _least_disagreement(task, _stacked(tallies[2])) if (lost or 0) > allowed else 0
    return Scored(scores, lost, least, len(theirs), len(distances), changed, len(tallies[0]))


def _stacked(tallies: Sequence[Any]) -> Any:
    return np.array(tallies, None if isinstance(tallies[0], np.ndarray) else object)


def _disagreement(task: Task, tallies: Sequence[Any]) -> float | None:
    lost = task.disagreement(_stacked(tallies))
    return None if lost is None else round(min(1.0, float(lost)), 9)


def _least_disagreement(task: Task, tallies: Any) -> float:
    drawn = (task.disagreement(tallies[picks]) for picks in _resamples(tallies))
    return float(np.quantile([lost or 0 for lost in drawn], 0.025))


def _resamples(tallies: Any) -> Iterator[Any]:
    """The groups that each resample of a bootstrap picks."""
    count, resamples, random = len(tallies), RESAMPLES, np.random.default_rng(0)
    if tallies.dtype == object:
        resamples = min(SLOW_RESAMPLES, max(FEWEST_RESAMPLES, SLOW_TALLIES // count))
    return (random.integers(count, size=count) for _ in range(resamples))


def _paired(task: Task, ours: Any, theirs: Any) -> dict[str, Score]:
    """Each score with a 95% interval on its loss, from resampling the groups of both alike."""

    def losses(picks: Any) -> dict[str, float]:
        got, want = task.score(ours[picks]), task.score(theirs[picks])
        signs = {name: 1 if task.scales[name].lower_is_better else -1 for name in want}
        return {n: float(signs[n] * (got[n] - want[n])) + 0.0 for n in want if n in got}

    is_same = ours.dtype != object and np.array_equal(ours, theirs)
    whole, drawn = losses(slice(None)), [] if is_same else list(map(losses, _resamples(ours)))
    got, want, scores = task.score(ours), task.score(theirs), {}
    for name, loss in whole.items():
        low, high = np.quantile(
            [each[name] for each in drawn if name in each] or [loss], [0.025, 0.975]
        )
        scores[name] = Score(
            value=got[name],
            reference=want[name],
            loss=loss,
            interval=(low, high),
            lower_is_better=task.scales[name].lower_is_better,
        )
    return scores
