"""Agreement on an integer or boolean output, allowing for ties in the floats behind it."""

from collections.abc import Sequence

import numpy as np

from trtforge.core.config.limits import Limits
from trtforge.core.records.origin import Origin
from trtforge.core.samples import Sample
from trtforge.core.tensors import Array, Arrays
from trtforge.evaluate.validate.findings import OutputAccuracy
from trtforge.evaluate.validate.rule import Changes, Margins, margins
from trtforge.evaluate.validate.wording import percent

# Fewer values than this in a sample could all be close calls.
MANY_VALUES = 20
# For each way of rounding, the floats that give the integer 0 lie between these.
CELLS = {"Round": (-0.5, 0.5), "Floor": (0, 1), "Ceil": (-1, 0)}


class DiscreteCheck:
    """Compares one integer or boolean output with the reference's, sample by sample."""

    def __init__(
        self, name: str, limits: Limits, origin: Origin, typical: Sequence[Arrays]
    ) -> None:
        """`typical` are some of the reference's outputs, which show how far apart scores lie."""
        self.name, self.limits, self.origin = name, limits, origin
        least = 1.0 if origin.kind == "exact" else limits.min_agreement
        class_name = None if origin.kind == "rounded" else str
        self.changes = Changes(self._margins(typical), least, "its values", class_name)
        self.is_large = False
        self.worst: tuple[float, Sample | None] = (1.0, None)

    def add(self, actual: Array, reference: Sample) -> None:
        """Count one sample."""
        ours, theirs = (
            side.astype(np.int64).ravel() for side in (actual, reference.arrays[self.name])
        )
        # The gap that the reference's scores had to cross to give our value.
        gaps = np.zeros(ours.shape)
        if (ours != theirs).any():
            gaps = self._gaps(ours, theirs, reference.arrays).ravel()
            gaps = np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)
        agreement = self.changes.add(theirs, ours, gaps, str(reference))
        if agreement < self.worst[0]:
            self.worst = (agreement, reference.holding({}))
        self.is_large = ours.size >= MANY_VALUES

    def finish(
        self, subject: str = "The output", most_changed: float = 1
    ) -> tuple[OutputAccuracy, list[str]]:
        """The figures, and what is wrong with them.

        By default any share may change as ties, since rounded amounts and the order of a top k are
        on the edge in most of their values.
        """
        changes, (lowest, sample) = self.changes, self.worst
        problem = changes.problem(most_changed)
        if (
            changes.agreement >= changes.least
            and self.is_large
            and lowest < min(changes.least, 0.5)
        ):
            problem = f"agrees in only {percent(lowest)} of {sample}"
        found = OutputAccuracy(
            agreement=changes.agreement, strict_agreement=changes.strict_agreement
        )
        if sample:
            found.worst_sample, found.worst_sample_name = sample.number, str(sample)
        return found, [f"{subject} {problem}."] if problem else []

    def _margins(self, typical: Sequence[Arrays]) -> Margins:
        if not self.origin.tensors:
            return Margins(0, 0, np.inf)
        scores, limits = [self._scores(outputs) for outputs in typical], self.limits
        if self.origin.kind != "rounded":
            return margins(
                scores, self.origin.axis if self.origin.kind == "index" else None, limits
            )
        # These are amounts, so each may be as far off as a float output's values may.
        values = np.concatenate([each.ravel() for each in scores])
        values = values[np.isfinite(values)]
        size = min(np.abs(values).max(), np.ptp(values)) if values.size else 0
        tie = limits.relative_error * size
        return Margins(tie, tie, max(tie, limits.worst_element_error * size))

    def _scores(self, reference: Arrays) -> Array:
        first, *other = (reference[name].astype(np.float64) for name in self.origin.tensors)
        with np.errstate(invalid="ignore"):
            return first - other[0] if other else first

    def _gaps(self, ours: Array, theirs: Array, reference: Arrays) -> Array:
        if not self.origin.tensors:
            return np.ones(ours.shape)
        scores = self._scores(reference)
        if self.origin.kind == "comparison":
            return np.where(np.isin(ours, (0, 1)), np.abs(scores).ravel(), np.inf)
        if self.origin.rounding == "Sign":
            return np.where(np.isin(ours, (-1, 0, 1)), np.abs(scores).ravel(), np.inf)
        if self.origin.kind == "rounded":
            # A plain cast goes towards zero.
            low, high = CELLS.get(self.origin.rounding) or (-1.0 * (ours <= 0), 1.0 * (ours >= 0))
            if reference[self.name].dtype == bool:
                low, high = -np.where(ours, np.inf, 0), np.where(ours, np.inf, 0)
            return np.maximum(
                np.maximum(ours + low - scores.ravel(), scores.ravel() - ours - high), 0
            )
        shape, axis = list(scores.shape), self.origin.axis
        count, shape[axis] = shape[axis], -1
        ours, theirs = ours.reshape(shape), theirs.reshape(shape)
        picked, best = (
            np.take_along_axis(scores, i.clip(0, count - 1), axis) for i in (ours, theirs)
        )
        # Among the top few of a tie any order will do, but none may come twice.
        order = np.argsort(ours, axis, kind="stable")
        repeats = np.zeros(ours.shape, bool)
        again = np.diff(np.take_along_axis(ours, order, axis), axis=axis, prepend=-1) == 0
        np.put_along_axis(repeats, order, again, axis)
        with np.errstate(invalid="ignore"):
            gaps = np.where(picked == best, 0, np.abs(picked - best))
        return np.where((ours >= 0) & (ours < count) & ~repeats, gaps, np.inf)
