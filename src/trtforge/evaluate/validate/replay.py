"""Validating a model whose host part selects, as suppression does. Rounding can change its choice.

The reference is replayed with the engines' own handoffs. Three things must then hold: the handoffs
are close to the reference's; the outputs are exactly what the reference's host part makes of them;
and what they gain or lose would also be gained or lost by errors no larger than the limits.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trtforge.core.batching import Interface
from trtforge.core.config.limits import Tolerance
from trtforge.core.errors import RunError
from trtforge.core.records.origin import Origin
from trtforge.core.samples import Infer, Sample, SampleSet
from trtforge.core.tensors import Array, Arrays, is_fill, is_float, norm
from trtforge.evaluate.validate.compare import compare
from trtforge.evaluate.validate.findings import Accuracy, OutputAccuracy
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.rule import WIDEST_TIE
from trtforge.evaluate.validate.sets import Matching
from trtforge.evaluate.validate.wording import beside, percent

EXACT = 1e-5


@dataclass
class Replay:
    """Runs the reference's host parts on an engine's handoffs, and compares what they select."""

    interface: Interface
    parts: Sequence[Infer]
    """The reference's."""
    info: ReferenceInfo
    tolerance: Tolerance
    problems: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        ports = {name: port for name, port in self.interface.outputs.items() if port.selected}
        self.axes = {n: port.set_axis for n, port in ports.items() if port.set_axis is not None}
        self.dense = list(
            dict.fromkeys([*self.interface.handoffs, *(n for n in ports if n not in self.axes)])
        )
        parts = (part for part in self.interface.parts if part.runs_on == "host")
        self.exact = [name for part in parts for name in part.outputs if name in ports]
        limits = self.tolerance.default
        # How much of the handoffs' error is left in: none, a tie's worth, and the most allowed.
        self.margins = (0.0, min(limits.relative_error, WIDEST_TIE), limits.worst_sample_error)
        self.sets = {name: [Matching() for _ in self.margins] for name in self.axes}

    def judge(self, feeds: Iterable[Arrays], traces: SampleSet, scratch: Path) -> Accuracy:
        """`traces` holds each batch's handoffs and outputs."""
        try:
            expected = SampleSet(scratch).write(self._expected(feeds, traces))
        except RunError as error:
            return Accuracy(problems=[f"The host cannot use what the engine gives it: {error}"])
        (first,) = expected.first(1)
        origins = {n: Origin(kind="opaque") for n in self.dense if not is_float(first[n].dtype)}
        info = self.info.model_copy(update={"outputs": self.dense, "origins": origins})
        subjects = {
            n: f'What the engine hands to the host, "{n}",' for n in self.interface.handoffs
        }
        accuracy = compare(traces, expected, info, self.tolerance, False, subjects=subjects)
        for name, (strict, tied, clear) in self.sets.items():
            accuracy.outputs[name] = found = OutputAccuracy(
                agreement=tied.agreement, strict_agreement=strict.agreement
            )
            found.relative_error = strict.relative_error if strict.squared_error else 0.0
            self._judge_set(name, strict, tied, clear)
        accuracy.problems += self.problems.values()
        return accuracy

    def _expected(self, feeds: Iterable[Arrays], traces: SampleSet) -> Iterator[Sample]:
        parts, last = self.interface.parts, self.parts[-1]
        for feed, trace in zip(feeds, traces, strict=True):
            own, theirs = dict(feed), {n: trace.arrays[n] for n in self.interface.handoffs}
            for part, infer in zip(parts, self.parts, strict=True):
                own |= infer(own | theirs if part.runs_on == "host" else own)
            for name in self.exact:
                self._check_exact(name, trace, own[name])
            read = [n for n in parts[-1].inputs if n in theirs and parts[-1].runs_on == "host"]
            replays = []
            for margin in self.margins if self.sets else self.margins[:1]:
                near = {name: _within(theirs[name], own[name], margin) for name in read}
                is_same = all(np.array_equal(near[name], theirs[name]) for name in read)
                replays.append(own if is_same else own | last(own | near))
            for name, matchings in self.sets.items():
                reach = self.tolerance.of(name).worst_sample_error
                for matching, replay in zip(matchings, replays, strict=True):
                    matching.add(
                        trace.arrays[name], replay[name], self.axes[name], reach, str(trace)
                    )
            yield trace.holding({name: replays[0][name] for name in self.dense})

    def _check_exact(self, name: str, trace: Sample, expected: Array) -> None:
        actual, share = trace.arrays[name], max(EXACT, self.info.rounding.get(name, 0))
        is_same = actual.shape == expected.shape
        if is_same and is_float(expected.dtype):
            floor = EXACT * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            is_same = np.allclose(actual, expected, share, floor, equal_nan=True)
        elif is_same:
            is_same = np.array_equal(actual, expected)
        if not is_same:
            self.problems.setdefault(
                name,
                f'Output "{name}" for {trace}, of shape {list(actual.shape)}, is not what the '
                f"reference makes of the same engine outputs, of shape {list(expected.shape)}.",
            )

    def _judge_set(self, name: str, strict: Matching, tied: Matching, clear: Matching) -> None:
        limits, problem = self.tolerance.of(name), None
        if clear.first_miss:
            problem = (
                f"loses {clear.lost:,} rows and gains {clear.gained:,} that were no close call, "
                f"the first in {clear.first_miss}"
            )
        elif tied.agreement < limits.min_agreement:
            shown, limit = beside(tied.agreement, limits.min_agreement, percent=True)
            problem = (
                f"shares {percent(strict.agreement)} of its rows with the reference, or {shown} "
                f"with ties, and needs {limit}"
            )
        elif strict.relative_error > max(limits.relative_error, self.info.rounding.get(name, 0)):
            shown, limit = beside(strict.relative_error, limits.relative_error)
            problem = f"has a relative error of {shown} in its rows, and the limit is {limit}"
        if problem:
            self.problems.setdefault(name, f'Output "{name}" {problem}.')


def _within(actual: Array, expected: Array, margin: float) -> Array:
    """The engine's values, each drawn to within a share of the reference's, or of a typical one."""
    if actual.shape != expected.shape or not is_float(expected.dtype):
        return actual
    real = np.where(is_fill(expected), 0, expected)
    room = margin * np.maximum(np.abs(real), norm(real.astype("d")) / max(1, real.size) ** 0.5)
    return np.clip(actual, expected - room, expected + room).astype(expected.dtype)
