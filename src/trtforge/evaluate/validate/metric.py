"""A user's own score."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from trtforge.core.config.limits import ScoreLimits, Tolerance
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.samples import Sample, by_item
from trtforge.core.tensors import Arrays
from trtforge.core.usercode import load_function
from trtforge.evaluate.validate.findings import Score
from trtforge.tasks.task import Scale, Task


def metric_scale(tolerance: Tolerance) -> Scale:
    """A metric that has a ceiling and no floor is an error, of which less is better."""
    own = tolerance.scores.get("metric", ScoreLimits())
    is_error = own.at_most is not None and own.at_least is None
    return Scale(tolerance.default.max_metric_drop, is_error, is_fraction=False)


class Metric:
    """Calls the user's `metric` on an engine's outputs and on the reference's."""

    def __init__(self, reference: str, inputs: Iterable[Sample], task: Task | None) -> None:
        """`reference` is its `module:function`. The inputs must be readable more than once."""
        self.name, self.inputs, self.task = reference, inputs, task
        self.function = load_function(reference)

    def of_reference(self, outputs: Iterable[Sample]) -> float:
        """Its value for the reference's outputs, which must be a finite number."""
        if not math.isfinite(value := self._of(outputs)):
            raise TrtforgeError(f"{self.name} gave {value} for the reference.", "Return a number.")
        return value

    def score(
        self,
        actual: Iterable[Sample],
        expected: Iterable[Sample],
        broken: bool,
        lower_is_better: bool,
    ) -> Score:
        """`broken` outputs may well have no score."""
        found = Score(reference=self.of_reference(expected), lower_is_better=lower_is_better)
        sign = -1 if lower_is_better else 1
        with suppress(*[TrtforgeError] * broken):
            if math.isfinite(value := self._of(actual)):
                found.value, found.loss = value, sign * (found.reference - value) + 0.0
        return found

    def loss_without(self, output: str, expected: Iterable[Sample], score: Score) -> float:
        """What the reference would lose with zeros in one output. Infinite if it has no score."""
        zeroed = (s.holding(s.arrays | {output: np.zeros_like(s.arrays[output])}) for s in expected)
        with suppress(TrtforgeError), np.errstate(all="ignore"):
            if math.isfinite(value := self._of(zeroed)):
                return (value - score.reference) * (1 if score.lower_is_better else -1)
        return math.inf

    def _of(self, outputs: Iterable[Sample]) -> float:
        with explained(
            f"{self.name} failed.", "It takes an iterator of samples, and returns a number."
        ):
            return float(self.function(self._samples(outputs)))

    def _samples(self, outputs: Iterable[Sample]) -> Iterator[dict[str, Any]]:
        for given, made in zip(by_item(self.inputs), by_item(outputs), strict=True):
            first, task = given[0], self.task
            label = task.written(first.label) if task and first.label is not None else first.label
            sample = {
                "name": first.name,
                "id": first.id,
                "label": label,
                "written_label": label if first.written is None else first.written,
                "inputs": _joined(given),
                "outputs": _joined(made),
            }
            if task:
                answer = task.decode([w.arrays for w in made], [w.about for w in given])
                sample["answer"] = task.plain(answer)
            yield sample


def _joined(windows: list[Sample]) -> Arrays:
    if len(windows) == 1:
        return windows[0].arrays
    return {name: np.concatenate([w.arrays[name] for w in windows]) for name in windows[0].arrays}
