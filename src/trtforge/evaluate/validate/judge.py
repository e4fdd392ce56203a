"""Measure one set of outputs in every way that the rule asks for, and apply it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

from trtforge.core.config.limits import Limits, Tolerance
from trtforge.core.samples import Sample, SampleSet, by_item
from trtforge.evaluate.validate import rule
from trtforge.evaluate.validate.answers import Scored, score_answers
from trtforge.evaluate.validate.compare import TYPICAL_SAMPLES, TYPICAL_VALUES
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.metric import Metric, metric_scale
from trtforge.evaluate.validate.noise import NoisyReference
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.wording import beside
from trtforge.tasks.decisions import NOTHING, Compared, Decisions
from trtforge.tasks.item import NO_ANSWER
from trtforge.tasks.task import Scale, Task


@dataclass
class MainSet:
    """What judging the set that has scores showed, for the sets at other shapes."""

    accuracy: Accuracy
    vouched: set[str]
    """The outputs for which a task's answers are evidence."""
    margins: rule.Margins | None = None


@dataclass
class Judge:
    """Judges the answers in `actual` against those in `expected`, both made from `inputs`."""

    info: ReferenceInfo
    tolerance: Tolerance
    task: Task | None
    inputs: SampleSet
    actual: SampleSet
    expected: SampleSet
    replayed: SampleSet | None = None
    """What the reference makes of the engine's choices, where those differ by ties in its graph.

    A decision that changes with such a tie is a tie too. Scores are still those of `expected`.
    """
    noisy: NoisyReference | None = None
    """Without it, the reference is taken to be steady on every item."""

    def add_scores(self, accuracy: Accuracy, metric_name: str | None) -> MainSet:
        """Complete a comparison of the tensors."""
        problems, vouched, metric, changes = list[str](), set[str](), None, None
        if self.task and accuracy.outputs:
            changes = self._changes(self.task, accuracy)
            allowed = 1 - self._least_agreement(self.task)
            scored = score_answers(self.task, self.actual, self.expected, self.inputs, allowed)
            accuracy.scores |= scored.scores
            accuracy.answer_count = scored.groups
            if not self.info.dataset.labelled:
                accuracy.mark_unlabelled()
            accuracy.changed_answers, accuracy.changed_count = scored.changed, scored.changed_count
            problems += self._score_problems(self.task, scored, changes, accuracy)
            problems += _change_problems(changes)
            if changes:
                own = (
                    replace(self, replayed=None, noisy=None)._changes(self.task, accuracy)
                    if accuracy.choices
                    else None
                )
                accuracy.decisions = counts = (own or changes).counts
                counts.ties = max(0, counts.changed - changes.unexcused)
                strict = (own or changes).strict_agreement
                accuracy.agreement = min(strict, 1 - (scored.disagreement or 0))
            is_enough = rule.are_enough(scored.items, changes.total if changes else 0)
            if is_enough and rule.are_evidence(scored.scores, self._scales(self.task)):
                vouched.update(self.task.preprocessing.outputs.values())
        elif self.info.scores and (limited := self._limited(accuracy, "top1", "top5")):
            scores = {name: accuracy.scores[name] for name in limited}
            is_enough = rule.are_enough(accuracy.samples, accuracy.samples)
            if is_enough and rule.are_evidence(scores, dict.fromkeys(scores, Scale())):
                vouched.add(self.info.scores)
        if metric_name:
            metric = Metric(metric_name, self.inputs, self.task)
            problems += self._metric_problems(metric, accuracy)
        problems += rule.asked_problems(self.tolerance.scores, accuracy)
        if self.info.near_chance and not rule.has_own_floor(self.tolerance.scores):
            accuracy.model_faults.append(self.info.near_chance)
        if self.task and not accuracy.broken:  # A score says best what was lost.
            accuracy.problems = problems + accuracy.problems
        else:
            accuracy.problems += problems

        def is_vouched_for(piece: str) -> bool:
            output = piece.split("#")[0]
            return output in vouched or bool(metric and self._vouches(metric, output, accuracy))

        rule.overrule(accuracy, is_vouched_for)
        return MainSet(accuracy, vouched, changes.margins if changes else None)

    def add_changes(self, accuracy: Accuracy, main: MainSet) -> None:
        """Complete a comparison at a shape that has only a few samples, and no scores."""
        if self.task and accuracy.outputs:
            changes = self._changes(self.task, accuracy, main.margins)
            accuracy.problems += _change_problems(changes, are_few=True)
            rule.overrule(accuracy, partial(rule.covers, main.accuracy, accuracy, main.vouched))

    def _least_agreement(self, task: Task) -> float:
        return rule.least_agreement(self.tolerance, task.slack, next(iter(task.scales)))

    def _changes(
        self, task: Task, accuracy: Accuracy, margins: rule.Margins | None = None
    ) -> rule.Changes | None:
        """None where the outputs are decisions already, which their own checks have judged.

        It is also None for a task whose answers hold no decisions.
        """
        read = {*task.preprocessing.outputs.values()}
        is_plain = read <= {*self.info.outputs} and not read <= {*self.info.origins}
        if accuracy.broken or not is_plain or not task.decides:
            return None
        rest, typical, values = self._decisions(task), [], 0
        for found in rest:
            typical.append(found)
            values += found[0].gaps.size if found[0].scores is None else found[0].scores.size
            if len(typical) == TYPICAL_SAMPLES or values > TYPICAL_VALUES:
                break
        limits = self.tolerance.of(next(iter(task.preprocessing.outputs.values())))
        margins = margins or rule.margins_of([decisions for decisions, _ in typical], limits)
        class_name = task.class_name if task.decides_classes else None
        changes = rule.Changes(margins, self._least_agreement(task), task.decides, class_name)
        for decisions, sample in chain(typical, rest):
            made = (decisions.expected != NOTHING) | (decisions.actual != NOTHING)
            changes.add(
                decisions.expected[made], decisions.actual[made], decisions.gaps[made], sample
            )
        if self.noisy and changes.agreement >= changes.least:
            changes.doubt(partial(self._is_steady, task, self.noisy, margins, limits))
        return changes

    def _decisions(self, task: Task) -> Iterator[tuple[Decisions, str]]:
        expected = self.expected if self.replayed is None else self.replayed
        for ours, theirs in _answers(self.actual, expected):
            yield _decide(task, ours, theirs), str(theirs[0])

    def _is_steady(
        self, task: Task, noisy: NoisyReference, margins: rule.Margins, limits: Limits, name: str
    ) -> bool:
        """Whether the reference is, on any item of this name."""
        for inputs, expected in _answers(self.inputs, self.expected):
            if str(expected[0]) == name:
                draws = noisy.outputs(inputs, rule.noise_share(limits))
                if rule.are_steady((_decide(task, each, expected) for each in draws), margins):
                    return True
        return False

    def _score_problems(
        self, task: Task, scored: Scored, changes: rule.Changes | None, accuracy: Accuracy
    ) -> list[str]:
        """What is wrong by the task's own limits. For a poor model, labels alone cannot show it."""
        all_tied = not changes.unexcused if changes else _agree(accuracy)
        problems, most = [], 1 - self._least_agreement(task)
        is_default = "min_agreement" not in self.tolerance.default.asked
        if (lost := scored.disagreement) is not None:
            accuracy.agreement = 1 - lost
            if not rule.holds(lost, scored.least_disagreement, most, all_tied and is_default):
                shown, limit = beside(1 - lost, 1 - most, percent=True)
                problems.append(
                    f"The answers agree with the reference's to {shown} by {task.agreement_by}, "
                    f"and need {limit}."
                )
        for name, score in scored.scores.items():
            default = task.scales[name].max_loss
            if default is None or self._limited(accuracy, name):
                continue
            if self.info.dataset.labelled:
                problems += rule.loss_problems(name, score, default, accuracy, all_tied)
            elif name != task.agreement_by and not problems:
                problems += rule.loss_problems(
                    name, score, max(default, most), Accuracy(), all_tied
                )
        return problems

    def _scales(self, task: Task) -> dict[str, Scale]:
        """With the most that each score may lose, and still be evidence."""
        scales = dict(task.scales)
        for name, own in self.tolerance.scores.items():
            if name in scales and own.max_loss is not None:
                scales[name] = replace(scales[name], max_loss=own.max_loss)
        return scales

    def _limited(self, accuracy: Accuracy, *names: str) -> list[str]:
        """Those of these scores whose loss the user has limited."""
        own = self.tolerance.scores
        known = (name for name in names if name in accuracy.scores and name in own)
        return [name for name in known if own[name].max_loss is not None]

    def _metric_problems(self, metric: Metric, accuracy: Accuracy) -> list[str]:
        scale = metric_scale(self.tolerance)
        score = metric.score(self.actual, self.expected, accuracy.broken, scale.lower_is_better)
        accuracy.scores["metric"] = score
        accuracy.metric, accuracy.reference_metric = score.value, score.reference
        is_asked = "max_metric_drop" in self.tolerance.default.asked
        if self._limited(accuracy, "metric") and not is_asked:
            return []
        return rule.loss_problems(metric.name, score, scale.max_loss or 0, accuracy)

    def _vouches(self, metric: Metric, output: str, accuracy: Accuracy) -> bool:
        """A metric is evidence about an output if it would fail an engine that gave zeros there."""
        items = _count(by_item(self.expected))
        if not (self._limited(accuracy, "metric") and rule.are_enough(items, items)):
            return False
        loss = metric.loss_without(output, self.expected, accuracy.scores["metric"])
        return loss > (self.tolerance.scores["metric"].max_loss or 0)


def _answers(others: SampleSet, expected: SampleSet) -> Iterator[tuple[list[Sample], list[Sample]]]:
    """The windows that make each answer, from two sets of the same samples."""
    pairs = zip(others, expected, strict=True)
    for _, group in groupby(pairs, lambda pair: pair[1].group or pair[1].number):
        if members := [pair for pair in group if pair[1].about != NO_ANSWER]:
            yield [pair[0] for pair in members], [pair[1] for pair in members]


def _decide(task: Task, actual: Sequence[Sample], expected: Sequence[Sample]) -> Decisions:
    pairs = zip(actual, expected, strict=True)
    return task.decisions([Compared(a.arrays, e.arrays, e.about) for a, e in pairs])


def _change_problems(changes: rule.Changes | None, are_few: bool = False) -> list[str]:
    problem = changes.problem(are_few=are_few) if changes else None
    return [f"The answer {problem}."] if problem else []


def _agree(accuracy: Accuracy) -> bool:
    """Whether every change in a discrete or selected output was excused."""
    shares = (each.agreement for each in accuracy.outputs.values())
    return not accuracy.broken and all(share in (None, 1) for share in shares)


def _count(things: Iterable[object]) -> int:
    return sum(1 for _ in things)
