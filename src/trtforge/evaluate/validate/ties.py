"""Validating outputs that follow from a choice, such as the boxes that a TopK gathers.

A witness says what the engine chose, and the reference is run again with those choices. Two things
must then hold: each choice is the reference's or a tie, by the rule for an integer output; and the
engine's outputs are within their limits of what the reference makes of those choices. So a witness
that is wrong can fail a sound engine, and cannot pass a faulty one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trtforge.core.batching import Interface, join, split
from trtforge.core.config.limits import Limits
from trtforge.core.errors import RunError
from trtforge.core.samples import Infer, Sample, SampleSet, batches
from trtforge.core.tensors import SPREAD_VALUES, Array, Arrays, is_fill
from trtforge.evaluate.validate.compare import typical_outputs
from trtforge.evaluate.validate.discrete import DiscreteCheck
from trtforge.evaluate.validate.findings import DecisionCounts
from trtforge.evaluate.validate.rule import MOST_CHANGED, WIDEST_ROUNDING_TIE

if TYPE_CHECKING:
    from trtforge.compiler.graph.choices import Choice

REPLAYED = "replayed"


@dataclass
class Batches:
    """A set of samples, in the full batches that an engine is given."""

    samples: SampleSet
    interface: Interface
    size: int

    def __iter__(self) -> Iterator[Sample]:
        for chunk in batches(self.samples, self.size):
            feed = join(self.interface.inputs, [sample.arrays for sample in chunk], self.size)
            title = f"the batch from {chunk[0]}" if self.size > 1 else str(chunk[0])
            yield Sample(feed, title, number=chunk[0].number)


Witness = Callable[[Sequence[str], Batches], Iterable[Arrays]]
"""Gives, for each batch, the values that some tensors have inside the graph that is judged."""


@dataclass
class Replayed:
    """The reference's outputs under an engine's choices, and the verdict on those choices."""

    outputs: SampleSet
    counts: DecisionCounts
    problems: list[str]


@dataclass
class Ties:
    """Runs the reference with the choices that a witness reports."""

    choices: Sequence["Choice"]
    reference: Infer
    """The graph from `with_given_choices`."""
    witness: Witness

    def replay(self, inputs: Batches, by_batch: bool, limits: Limits, folder: Path) -> Replayed:
        """The outputs go to `REPLAYED` in `folder`, a sample at a time, unless `by_batch`."""
        runs = SampleSet(folder / "runs").write(self._runs(inputs))
        counts = DecisionCounts(unit="the choices in its graph", total=0, changed=0, ties=0)
        typical, problems = typical_outputs(runs), []
        checks = [_ChoiceCheck(choice, limits, typical) for choice in self.choices]
        for run in runs:
            for check in checks:
                check.add_run(run)
        for check in checks:
            choice, own = check.choice, check.changes.counts
            counts.total += own.total
            counts.changed += own.changed
            counts.ties += own.ties
            # The order of a top k is on the edge in most of its places, and so are rounded amounts.
            most = MOST_CHANGED if choice.is_hidden and choice.operator != "TopK" else 1
            problems += check.finish(f'The choice of "{choice.node}" ({choice.operator})', most)[1]
        outputs = runs if by_batch else SampleSet(folder / REPLAYED).write(_rows(runs, inputs))
        return Replayed(outputs, counts, problems)

    def _runs(self, inputs: Batches) -> Iterator[Sample]:
        seen = self.witness([choice.result for choice in self.choices], inputs)
        for batch, chosen in zip(inputs, seen, strict=True):
            given = {choice.given: chosen[choice.result] for choice in self.choices}
            found = self.reference(batch.arrays | given)
            for choice in self.choices:
                if given[choice.given].shape != found[choice.own].shape:
                    raise RunError(f'"{choice.result}" has another shape in the lowered graph.')
            yield batch.holding(found | given)


class _ChoiceCheck(DiscreteCheck):
    """A hidden choice can move an output by any amount, so its ties are narrower than an output's.

    Each column of a comparison has its own scale, as the features of a table do.
    """

    def __init__(self, choice: "Choice", limits: Limits, typical: Sequence[Arrays]) -> None:
        self.choice, self._scale = choice, np.ones(())
        if choice.is_hidden and choice.origin.kind == "comparison":
            self._scale = _column_sizes([each[choice.origin.tensors[0]] for each in typical])
        super().__init__(choice.own, limits, choice.origin, typical)
        if choice.is_hidden and choice.origin.kind == "rounded":
            tie = min(self.changes.margins.tie, WIDEST_ROUNDING_TIE)
            self.changes.margins = replace(self.changes.margins, tie=tie)

    def add_run(self, run: Sample) -> None:
        self.add(run.arrays[self.choice.given], run)

    def _scores(self, reference: Arrays) -> Array:
        scores = super()._scores(reference)
        return scores / self._scale if scores.shape[-1:] == self._scale.shape else scores


def _column_sizes(scores: Sequence[Array]) -> Array:
    """The root mean square of each column, or one 1 if there are too few rows to tell."""
    if len({each.shape[-1:] for each in scores}) > 1 or not scores[0].ndim or not scores[0].size:
        return np.ones(())
    rows = np.concatenate([each.reshape(-1, each.shape[-1]) for each in scores]).astype("d")
    if len(rows) < SPREAD_VALUES:
        return np.ones(())
    sizes = np.sqrt((np.ma.masked_where(is_fill(rows), rows) ** 2).mean(0)).filled(1)
    return np.where(sizes > 0, sizes, 1)


def _rows(runs: SampleSet, inputs: Batches) -> Iterator[Sample]:
    ports = inputs.interface.outputs
    for chunk, run in zip(batches(inputs.samples, inputs.size), runs, strict=True):
        rows = split(ports, {name: run.arrays[name] for name in ports}, inputs.size)
        yield from (sample.holding(row) for sample, row in zip(chunk, rows, strict=False))
