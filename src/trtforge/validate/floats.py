"""The error in a float output: overall, and in its worst sample, channel and element."""

from array import array

import numpy as np

from trtforge.config.limits import Limits
from trtforge.tensors import Array, Arrays, is_fill
from trtforge.validate.distance import Distance
from trtforge.validate.findings import OutputAccuracy

TINY = 1e-300
# A sample that is nearly zero is judged against this share of a typical one.
QUIET_SAMPLE = 0.25
# A channel is judged on its own scale, down to a floor. The floor is a share of the output's
# scale, or of 1 if that is less, so that coordinates in the hundreds cannot hide the scores
# beside them. It is high where small values are mere leftovers: probabilities, and channels
# that a ReLU mostly zeroes.
CHANNEL_FLOOR = 1e-3
LEFTOVER_FLOOR = 0.3
MIN_CHANNEL_VALUES = 6
# A mask's filler may shrink to fit 16 bits, as long as it still masks.
SMALLEST_FILL = 9e3


class FloatCheck:
    def __init__(self, name: str, limits: Limits) -> None:
        self.name, self.limits = name, limits
        self.rows = array("d")  # Per sample: error norm, norm, largest error, peak, cosine.
        self.non_finite: list[int] = []
        self.channels, self.distance = _Channels(), Distance()

    def add(self, actual: Array, reference: Arrays) -> None:
        got, want = actual.astype(np.float64), reference[self.name].astype(np.float64)
        masks = (np.sign(got) == np.sign(want)) & (np.abs(got) >= SMALLEST_FILL)
        settled = np.isnan(want) | (is_fill(want) & masks & (np.isfinite(got) | np.isinf(want)))
        broken = ~settled & ~(np.isfinite(got) & np.isfinite(want))
        if broken.any():
            self.non_finite.append(len(self.rows) // 5)
        got, want = (np.atleast_1d(np.where(settled | broken, 0, side)) for side in (got, want))
        norm, peak = _norm(want), np.abs(want).max(initial=0)
        largest = np.abs(got - want).max(initial=0)
        cosine = np.sum(got * want) / max(_norm(got) * norm, TINY) if largest else 1
        self.rows.extend([_norm(got - want), norm, largest, peak, cosine])
        self.channels.add(got, want)
        self.distance.add(got, want)

    def finish(self) -> tuple[OutputAccuracy, list[str]]:
        distance, norm, largest, peak, cosine = np.array(self.rows).reshape(-1, 5).T
        overall = self.distance.total() / max(_norm(norm), TINY)
        samples = distance / np.maximum(norm, QUIET_SAMPLE * _rms(norm) + TINY)
        elements = largest / np.maximum(peak, QUIET_SAMPLE * _rms(peak) + TINY)
        channel, where = self.channels.worst()
        limits = self.limits
        tests = [
            (overall, limits.relative_error, "a relative error"),
            (samples.max(), limits.worst_sample_error, f"in sample {samples.argmax()} an error"),
            (channel, limits.worst_channel_error, f"at {where} an error"),
            (
                elements.max(),
                limits.worst_element_error,
                f"in one value of sample {elements.argmax()} an error",
            ),
        ]
        problems = [
            f'Output "{self.name}" has {what} of {value:.3g}, and the limit is {limit:.3g}.'
            for value, limit, what in tests
            if not value <= limit
        ][:1]
        if self.non_finite:
            problems.insert(
                0,
                f'Output "{self.name}" is non-finite where the reference is not, or the reverse, '
                f"in {len(self.non_finite)} of {len(norm)} samples (first in sample "
                f"{self.non_finite[0]}).",
            )
        if limits.min_cosine is not None and cosine.min() < limits.min_cosine:
            problems.append(
                f'Output "{self.name}" has cosine {cosine.min():.5f} to the reference in sample '
                f"{cosine.argmin()}, and the limit is {limits.min_cosine:.5f}."
            )
        if not problems and self.channels.ignores_input(limits.relative_error):
            problems.append(
                f'Output "{self.name}" does not follow the input from sample to sample.'
            )
        if self.non_finite:  # What is left would look like a small error.
            return OutputAccuracy(worst_sample=self.non_finite[0]), problems
        return OutputAccuracy(
            relative_error=overall,
            worst_sample=samples.argmax(),
            worst_sample_error=samples.max(),
            worst_channel_error=channel,
            worst_element_error=elements.max(),
            min_cosine=cosine.min(),
        ), problems


def _norm(values: Array) -> float:
    # Not BLAS, whose last digits depend on how many threads it has.
    return float(np.sqrt(np.sum(values**2)))


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


class _Channels:
    """Sums over samples, element by element. Any axis may be the channels, so each is tried."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: Array | None = None
        self.ragged = False
        self.probabilities = True

    def add(self, got: Array, want: Array) -> None:
        if self.sums is None:
            self.sums = np.zeros((5, *want.shape))
        self.ragged |= self.sums.shape[1:] != want.shape or not want.size
        if not self.ragged:
            error = got - want
            for total, term in zip(
                self.sums, (error**2, want**2, want == 0, error, want), strict=True
            ):
                total += term
            self.count += 1
            self.probabilities &= bool(want.min() >= 0 and want.max() <= 1)

    def worst(self) -> tuple[float, str]:
        if self.sums is None or self.ragged:
            return 0.0, ""
        means, worst = self.sums[:3] / self.count, (0.0, "")
        unit = min(1.0, float(np.sqrt(means[1].mean())))
        for axis, size in enumerate(means.shape[1:]):
            if size == 1 or self.count * means[0].size // size < MIN_CHANNEL_VALUES:
                continue
            error, power, zeros = np.moveaxis(means, axis + 1, 1).reshape(3, size, -1).mean(2)
            floor = unit * np.where(
                self.probabilities | (zeros > 0.5), LEFTOVER_FLOOR, CHANNEL_FLOOR
            )
            ratio = np.sqrt(error) / np.maximum(np.sqrt(power), floor + TINY)
            worst = max(worst, (float(ratio.max()), f"index {ratio.argmax()} of axis {axis}"))
        return worst

    def ignores_input(self, tolerance: float) -> bool:
        """Whether the error is as large as all that tells one sample's output from another's.

        Outputs that share a large offset would otherwise pass while stuck or out of order.
        """
        if self.sums is None or self.ragged or self.count < MIN_CHANNEL_VALUES:
            return False
        error_squared, power, _, error, mean = self.sums / self.count
        signal, noise = (power - mean**2).sum(), (error_squared - error**2).sum()
        return bool(signal > (tolerance / 10) ** 2 * power.sum() and noise > 0.8 * signal)
