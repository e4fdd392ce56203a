"""The error in a float output: overall, and in its worst sample, channel and element."""

from array import array

import numpy as np

from trtforge.core.config.limits import HALF_WRONG, Limits
from trtforge.core.samples import Sample
from trtforge.core.tensors import CONSTANT, SPREAD_VALUES, Array, is_fill, norm, without_offset
from trtforge.evaluate.validate.channels import Channels
from trtforge.evaluate.validate.distance import Distance
from trtforge.evaluate.validate.findings import OutputAccuracy
from trtforge.evaluate.validate.wording import beside

TINY = 1e-300
# A sample that is nearly zero is judged against this share of a typical one.
QUIET_SAMPLE = 0.25
# Outputs that differ by less than this share of their size are nearly alike.
NEARLY_ALIKE = 0.1
# A mask's filler may shrink to fit 16 bits, as long as it still masks.
SMALLEST_FILL = 9e3
# Two right fp32 results differ by a few units of rounding.
FP32_ROUNDING = 8 * float(np.finfo(np.float32).eps)
FIGURES = ("distance", "largest", "cosine", "count", "mean", "spread", "low", "high")


class FloatCheck:
    """Compares one float output with the reference's, sample by sample."""

    def __init__(
        self,
        name: str,
        limits: Limits,
        rounding: float = 0,
        scores: bool = False,
        by_row: bool = False,
    ) -> None:
        """`rounding` is the error that the output's own type adds. `scores` are a classifier's.

        With `by_row`, a sample has any number of rows, and its columns are the channels.
        """
        self.name, self.limits, self.scores, self.by_row = name, limits, scores, by_row
        self.rounding = max(rounding, FP32_ROUNDING)
        self.rows, self.numbers, self.names = array("d"), array("q"), list[str]()
        self.non_finite: list[int] = []
        self.channels, self.distance = Channels(), Distance()

    def add(self, actual: Array, reference: Sample) -> None:
        """Count one sample."""
        got, want = actual.astype(np.float64), reference.arrays[self.name].astype(np.float64)
        masks = (np.sign(got) == np.sign(want)) & (np.abs(got) >= SMALLEST_FILL)
        settled = np.isnan(want) | (is_fill(want) & masks & (np.isfinite(got) | np.isinf(want)))
        broken = ~settled & ~(np.isfinite(got) & np.isfinite(want))
        if broken.any():
            self.non_finite.append(len(self.names))
        real = want[~(settled | broken)]
        mean = real.mean() if real.size else 0.0
        got, want = (np.atleast_1d(np.where(settled | broken, mean, side)) for side in (got, want))
        largest = np.abs(got - want).max(initial=0)
        cosine = np.sum(got * want) / max(norm(got) * norm(want), TINY) if largest else 1
        ends = real.min(initial=mean), real.max(initial=mean)
        self.rows.extend(
            [norm(got - want), largest, cosine, real.size, mean, norm(real - mean), *ends]
        )
        self.numbers.append(reference.number)
        self.names.append(str(reference))
        for pair in zip(got, want, strict=True) if self.by_row else [(got, want)]:
            self.channels.add(*pair)
        self.distance.add(got, want)

    def finish(self, subject: str = "The output") -> tuple[OutputAccuracy, list[str]]:
        """The figures, and what is wrong with them, in sentences that start with `subject`."""
        row = dict(zip(FIGURES, np.array(self.rows).reshape(-1, len(FIGURES)).T, strict=True))
        limits, (whole, peak, around, reach) = self.limits, self._sizes(row)
        size, peak = without_offset(whole, around), without_offset(peak, reach)
        overall = self.distance.total() / max(norm(size), TINY)
        between = None if self.scores or self.by_row else self.channels.between_samples()
        if between:
            around = np.minimum(around, np.maximum(between, np.abs(whole - np.median(whole))))
        around = np.maximum(around, self.rounding * whole / HALF_WRONG)
        samples = _errors(row["distance"], size, around, limits.worst_sample_error)
        elements = _errors(row["largest"], peak, reach, limits.worst_element_error)
        # No limit is tighter than the output's own type can be.
        finest = self.rounding * norm(whole) / max(norm(size), TINY)
        channel, where = self.channels.worst(limits, self.rounding, across_samples=not self.scores)
        worst, at = int(samples.argmax()), self.names[elements.argmax()]
        tests = [
            (overall, limits.relative_error, "a relative error"),
            (samples[worst], limits.worst_sample_error, f"in {self.names[worst]} an error"),
            (channel or 0, limits.worst_channel_error, f"{where} an error"),
            (elements.max(), limits.worst_element_error, f"in one value of {at} an error"),
        ]
        problems = [
            "{} has {} of {}, and the limit is {}.".format(
                subject, what, *beside(value, max(limit, finest))
            )
            for value, limit, what in tests
            if not value <= max(limit, finest)
        ][:1]
        if problems and norm(size) < 0.5 * norm(whole):
            problems[0] += " Its values share a large offset, so they are judged by their spread."
        elif problems and between and overall <= limits.relative_error:
            problems[0] += _remark_on_alike_samples(between / np.sqrt(np.mean(whole**2)))
        if self.non_finite:
            worst = min(self.non_finite, key=self.numbers.__getitem__)
            problems.insert(
                0,
                f"{subject} is non-finite where the reference is not, or the reverse, "
                f"in {len(self.non_finite)} of {len(size)} samples (first in {self.names[worst]}).",
            )
        cosine = row["cosine"]
        if limits.min_cosine is not None and cosine.min() < limits.min_cosine:
            shown, limit = beside(cosine.min(), limits.min_cosine)
            problems.append(
                f"{subject} has cosine {shown} to the reference in "
                f"{self.names[cosine.argmin()]}, and the limit is {limit}."
            )
        if not problems and self.channels.ignores_input(limits.relative_error):
            problems.append(f"{subject} does not follow the input from sample to sample.")
        found = OutputAccuracy(
            worst_sample=self.numbers[worst], worst_sample_name=self.names[worst]
        )
        if self.non_finite:  # What is left would look like a small error.
            return found, problems
        found.relative_error, found.worst_sample_error = overall, float(samples[worst])
        found.worst_channel_error, found.worst_element_error = channel, float(elements.max())
        found.min_cosine = float(cosine.min())
        return found, problems

    def _sizes(self, row: dict[str, Array]) -> tuple[Array, Array, Array, Array]:
        """Each sample's norm and peak, measured from zero and then from its offset."""
        count, mean, spread = row["count"], row["mean"], row["spread"]
        whole = np.sqrt(spread**2 + count * mean**2)
        peak = np.maximum(np.abs(row["low"]), np.abs(row["high"]))
        # The offset is a sample's own if it has enough values to show one, and else that of all.
        has_own = np.median(count) >= (2 if self.scores else SPREAD_VALUES)
        shared = np.sum(count * mean) / max(count.sum(), 1)
        for centre in (mean, shared) if has_own else (shared,):
            around = np.sqrt(spread**2 + count * (mean - centre) ** 2)
            if norm(around) > CONSTANT * norm(whole):
                reach = np.maximum(row["high"] - centre, centre - row["low"])
                # A sample that is flat by chance is no finer than a typical one.
                around, reach = (np.maximum(each, np.median(each)) for each in (around, reach))
                return whole, peak, around, reach
        return whole, peak, whole, peak


def _remark_on_alike_samples(share: float) -> str:
    """Explain why an output that is close as a whole can fail, if its samples differ so little."""
    if share >= NEARLY_ALIKE:
        return ""
    return (
        f" The output differs from sample to sample by only {share:.2g} of its size, and errors "
        "are judged against that difference. Check that the model has its trained weights, and "
        "that `data` is as varied as what it will serve."
    )


def _errors(error: Array, size: Array, spread: Array, limit: float) -> Array:
    """Each sample's error over its size. However wide the limit, half the spread is too much."""
    size = np.minimum(size, spread * max(1, HALF_WRONG / limit))
    return error / np.maximum(size, QUIET_SAMPLE * np.sqrt(np.mean(size**2)) + TINY)
