"""The error in each channel of a float output. Any axis may be the channels, so each is tried."""

import numpy as np

from trtforge.core.config.limits import Limits
from trtforge.core.tensors import CONSTANT, SPREAD_VALUES, Array

TINY = 1e-300
# A channel is judged on its own scale, down to a floor. The floor is a share of the output's
# scale, or of 1 if that is less, so that coordinates in the hundreds cannot hide the scores
# beside them. It is high where small values are mere leftovers: probabilities, and channels
# that a ReLU mostly zeroes. So it is where all samples are alike, and one is small by chance.
CHANNEL_FLOOR = 1e-3
LEFTOVER_FLOOR = 0.3
MIN_CHANNEL_VALUES = 6
# An error under this share of what varies is never a fault, even at fp32.
FINEST_OF_SPREAD = 0.01


class Channels:
    """Sums over samples, element by element."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: Array | None = None
        self.first = np.zeros(())
        self.ragged = False
        self.probabilities = True
        self.within: dict[int, Array] = {}

    def add(self, got: Array, want: Array) -> None:
        """Count one sample."""
        if self.sums is None:
            self.sums, self.first = np.zeros((6, *want.shape)), want
        self.ragged |= self.sums.shape[1:] != want.shape or not want.size
        if self.ragged:
            return
        # Measured from the first sample, a small spread is not lost in a large offset.
        error, moved = got - want, want - self.first
        terms = (error**2, want**2, want == 0, error, moved, moved**2)
        for total, term in zip(self.sums, terms, strict=True):
            total += term
        self.count += 1
        self.probabilities &= bool(want.min() >= 0 and want.max() <= 1)
        # Scores for each token lie along the last axis, and those for each pixel along the second.
        for axis in {3: [2], 4: [1]}.get(want.ndim, ()):
            if want.shape[axis] > 1:
                variances = np.array([each.var(axis).mean() for each in (error, want)])
                self.within[axis] = self.within.get(axis, 0) + variances

    def worst(
        self, limits: Limits, rounding: float, across_samples: bool
    ) -> tuple[float | None, str]:
        """The largest error of a channel over its size, and where. None if none can be measured.

        With `across_samples` a channel's size is its spread, if that is less: its own offset, the
        same in every sample, says nothing about any of them.
        """
        if self.sums is None or self.ragged or self.count * self.first.size < MIN_CHANNEL_VALUES:
            return None, ""
        error, power, zeros, _, moved, moved_squared = self.sums / self.count
        centre, variance = self.first + moved, np.maximum(moved_squared - moved**2, 0)
        unit, limit = min(1.0, float(np.sqrt(power.mean()))), limits.worst_channel_error
        # Scales a spread so that no limit asks for more than fp32, or the output's type, can give.
        slack, worst = max(1.0, FINEST_OF_SPREAD / limit), (0.0, "")
        for axis, size in enumerate(error.shape):
            if (
                size == 1 and error.size > 1
            ) or self.count * error.size // size < MIN_CHANNEL_VALUES:
                continue

            def by_channel(values: Array, axis: int = axis, size: int = size) -> Array:
                return np.moveaxis(values, axis, 0).reshape(size, -1)

            scale = np.sqrt(by_channel(power).mean(1))
            is_chance = not moved_squared.any() and error.size // size < MIN_CHANNEL_VALUES
            is_leftover = self.probabilities | is_chance | (by_channel(zeros).mean(1) > 0.5)
            floor = unit * np.where(is_leftover, LEFTOVER_FLOOR, CHANNEL_FLOOR) + TINY
            spread = np.sqrt(by_channel(variance).mean(1) + by_channel(centre).var(1))
            varies = spread > CONSTANT * scale
            if across_samples and varies.any() and self.count >= MIN_CHANNEL_VALUES:
                # A channel that is saturated is no finer than a typical one.
                spread = np.maximum(spread, min(1.0, float(np.median(spread[varies]))))
                spread = np.maximum(slack * spread, rounding * scale / limit)
                scale = np.where(varies, np.minimum(scale, spread), scale)
            ratio = np.sqrt(by_channel(error).mean(1)) / np.maximum(scale, floor)
            worst = max(worst, (float(ratio.max()), f"at index {ratio.argmax()} of axis {axis}"))
        level = float(np.sqrt(power.mean()))
        for axis, variances in self.within.items():
            noise, signal = np.sqrt(variances / self.count)
            if signal > CONSTANT * level and error.size >= SPREAD_VALUES:
                ratio = noise / max(slack * signal, rounding * level / limit)
                worst = max(worst, (float(ratio), f"between its values along axis {axis}"))
        return worst

    def between_samples(self) -> float | None:
        """How far a typical sample lies from the mean of all. None if that cannot be told."""
        if self.sums is None or self.ragged or self.count < MIN_CHANNEL_VALUES:
            return None
        _, power, _, _, moved, moved_squared = self.sums / self.count
        variance = float((moved_squared - moved**2).sum())
        return variance**0.5 if variance > CONSTANT**2 * power.sum() else None

    def ignores_input(self, tolerance: float) -> bool:
        """Whether the error is as large as all that tells one sample's output from another's.

        Outputs that share a large offset would otherwise pass while stuck or out of order.
        """
        if self.sums is None or self.ragged or self.count < MIN_CHANNEL_VALUES:
            return False
        error_squared, power, _, error, moved, moved_squared = self.sums / self.count
        signal, noise = (moved_squared - moved**2).sum(), (error_squared - error**2).sum()
        return bool(signal > (tolerance / 10) ** 2 * power.sum() and noise > 0.8 * signal)
