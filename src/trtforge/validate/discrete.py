"""Agreement on an integer or boolean output, allowing for ties in the floats behind it."""

import numpy as np

from trtforge.config.limits import Limits
from trtforge.graph.origin import Origin
from trtforge.tensors import Array, Arrays, is_fill
from trtforge.validate.findings import OutputAccuracy

# Scores this close, as a share of their size, are tied however coarse the precision is.
WIDEST_TIE = 1e-2


def tie_margin(scores: Array, limits: Limits) -> float:
    real = scores[~is_fill(scores)].astype(np.float64)
    size = float(np.sqrt(np.mean(real**2))) if real.size else 0.0
    return min(limits.relative_error, WIDEST_TIE) * size


class DiscreteCheck:
    def __init__(self, name: str, limits: Limits, origin: Origin) -> None:
        self.name, self.limits, self.origin = name, limits, origin
        self.matching = self.total = self.samples = 0
        self.worst = (1.0, 0)

    def add(self, actual: Array, reference: Arrays) -> None:
        expected = reference[self.name]
        agrees = (actual == expected).ravel()
        if not agrees.all():
            agrees |= self._tied(
                actual.astype(np.int64), expected.astype(np.int64), reference
            ).ravel()
        self.matching += int(agrees.sum())
        self.total += agrees.size
        if agrees.size >= 20:  # Fewer could be a few close calls.
            self.worst = min(self.worst, (float(agrees.mean()), self.samples))
        self.samples += 1

    def finish(self) -> tuple[OutputAccuracy, list[str]]:
        agreement = self.matching / self.total if self.total else 1.0
        least = 1.0 if self.origin.kind == "exact" else self.limits.min_agreement
        problems = []
        if agreement < least:
            problems.append(
                f'Output "{self.name}" agrees with the reference in {agreement:.2%} of its values, '
                f"ties included, and needs {least:.2%}."
            )
        elif self.worst[0] < min(least, 0.5):
            problems.append(
                f'Output "{self.name}" agrees in only {self.worst[0]:.0%} of sample '
                f"{self.worst[1]}."
            )
        return OutputAccuracy(agreement=agreement), problems

    def _tied(self, actual: Array, expected: Array, reference: Arrays) -> Array:
        behind = [reference[name].astype(np.float64) for name in self.origin.tensors]
        match self.origin.kind:
            case "rounded":
                allowed = max(1, self.limits.relative_error * np.abs(expected).max())
                is_flag = reference[self.name].dtype == bool
                return np.abs(actual - expected) <= (0 if is_flag else allowed)
            case "comparison":
                left, right = np.broadcast_arrays(*behind)
                close = np.abs(left - right) <= tie_margin(np.stack([left, right]), self.limits)
                return close.ravel() & np.isin(actual.ravel(), (0, 1))
            case "index":
                scores, axis = behind[0], self.origin.axis
                shape = list(scores.shape)
                count, shape[axis] = shape[axis], -1
                ours, theirs = actual.reshape(shape), expected.reshape(shape)
                picked = np.take_along_axis(scores, ours.clip(0, count - 1), axis)
                gap = np.abs(picked - np.take_along_axis(scores, theirs, axis))
                return (gap <= tie_margin(scores, self.limits)) & (ours >= 0) & (ours < count)
        return np.zeros(actual.shape, bool)
