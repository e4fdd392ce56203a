"""The fewest layers to keep in fp32 so that a 16-bit cell that failed passes, in bounded time."""

import time
from collections.abc import Mapping, Sequence
from itertools import accumulate

from onnx import ModelProto
from pydantic import BaseModel

from trtforge.compiler.graph.walk import nodes
from trtforge.compiler.graph.widen import FLOAT
from trtforge.compiler.precision import hazards
from trtforge.compiler.precision.half_sums import long_sums, widenable
from trtforge.compiler.precision.lower import Lowering
from trtforge.core.config.limits import Tolerance
from trtforge.core.errors import UnsupportedError
from trtforge.evaluate.search.kept_layers import Judge, by_error_for_work, fewest_to_keep
from trtforge.evaluate.search.pace import Say, silent
from trtforge.evaluate.search.probes import evaluation_peaks, excess_of, worst_feeds
from trtforge.evaluate.search.sensitivity import Sensitivity
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.held_out import MARGIN
from trtforge.evaluate.validate.validator import Validator

RANKING_SHARE = 0.4  # Of the time.
FIRST_GUESS = 0.75  # Of a limit: the error that the first trial aims at.
SUREST = 0.25  # Of that error: what the last trial aims at, when time is up and none has passed.


class Repair(BaseModel):
    """What a search found, or else what it tried."""

    layers: list[str] | None = None
    tf32: bool = True
    fp32_sums: bool = False
    failure: str = ""


def find_repair(
    lowering: Lowering,
    validator: Validator,
    failed: Accuracy,
    judge: Judge,
    seconds: float,
    say: Say = silent,
    needs_tf32: bool = False,
) -> Repair:
    """Keep what overflows, add up matmuls in fp32, and keep the layers that add the most error.

    `judge` validates a lowered graph, with TF32 if `lowering.tf32` allows it at that moment.
    However little time is left, it tries the sums, and then its best guess and its surest choice
    of layers: with TF32 and, unless the caller `needs_tf32`, without.
    """
    deadline = time.monotonic() + seconds
    trials = _Trials(lowering, validator.tolerance, judge, say)
    unsafe = _unseen_hazards(lowering, validator) if failed.broken or failed.fails_at_an_end else []
    if unsafe and (kept := fewest_to_keep(lowering, trials.judge, [], unsafe, say)):
        return Repair(layers=kept.fp32)
    lowering.fp32_sums = _has_long_matmuls(lowering)
    if lowering.fp32_sums:
        say("Trying with the sums of matmuls in fp32.")
        if trials.passes(unsafe):
            return Repair(layers=unsafe, fp32_sums=True)
    say("Ranking the layers by the error that each adds.")
    feeds = worst_feeds(validator, trials.closest or failed, batch=2)
    sensitivity = Sensitivity(lowering, feeds, {*unsafe, *lowering.kept_fp32})
    ranking = sensitivity.ranking(RANKING_SHARE * (deadline - time.monotonic()))
    # Where decisions fail and no error does, nothing says how far the errors must fall.
    excess = excess_of(trials.closest or failed, validator.tolerance)
    left = FIRST_GUESS / excess if excess > 1 else 0.5
    order, errors = by_error_for_work(ranking, lowering.costs, left), dict(ranking)
    # TF32 has no more digits than fp16. An engine without it needs a process of its own, so TF32
    # gets the first half of the time, unless its own error is already past the limit.
    if needs_tf32:
        modes = [True]
    else:
        floor, whole = sensitivity.error_of_tf32(), sensitivity.error(sensitivity.layers)
        modes = [True, False] if floor <= left / FIRST_GUESS * whole else [False]
    for tf32 in modes:
        lowering.tf32, share = tf32, left / 2 if tf32 else left
        kept = fewest_to_keep(
            lowering,
            trials.judge,
            order,
            unsafe,
            say,
            first=_count_that_leaves(share, order, errors),
            surest=_count_that_leaves(SUREST * share, order, errors),
            deadline=deadline,
            give_up_at=deadline if tf32 == modes[-1] else (time.monotonic() + deadline) / 2,
        )
        if kept:
            if lowering.fp32_sums and time.monotonic() + trials.longest_seconds <= deadline:
                # Sums in fp32 halve the rate of a GeForce card's matmuls, and may not be needed.
                say("Trying those layers with the sums in fp16.")
                lowering.fp32_sums = False
                lowering.fp32_sums = not trials.passes(kept.fp32)
            return Repair(layers=kept.fp32, tf32=tf32, fp32_sums=lowering.fp32_sums)
    if time.monotonic() + trials.longest_seconds > deadline:
        stop = f"It stopped at lower.repair_seconds: {seconds:g}, and may get further in more."
        return Repair(failure=f"{trials.summary()} {stop}")
    return Repair(failure=f"{trials.summary()} Use a higher precision.")


class _Trials:
    """Judges each trial with a margin, since the samples that judge it also guide the search."""

    def __init__(self, lowering: Lowering, tolerance: Tolerance, judge: Judge, say: Say) -> None:
        self._lowering, self._tolerance, self._judge, self._say = lowering, tolerance, judge, say
        self._used_tf32: list[bool] = []
        self.closest: Accuracy | None = None
        self.longest_seconds = 0.0

    def judge(self, model: ModelProto) -> Accuracy:
        started = time.monotonic()
        accuracy = self._judge(model)
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - started)
        self._used_tf32.append(self._lowering.tf32)
        excess = excess_of(accuracy, self._tolerance)
        if not accuracy.problems and MARGIN < excess <= 1:
            accuracy.problems.append(
                f"Its error is {excess:.0%} of the limit. Repair needs at most {MARGIN:.0%}, since "
                "the samples that judge it also guide it."
            )
        self._say(f"That fails. {accuracy.problems[0]}" if accuracy.problems else "That passes.")
        if not accuracy.broken:
            others = [self.closest] if self.closest else []
            self.closest = min([*others, accuracy], key=lambda a: excess_of(a, self._tolerance))
        return accuracy

    def passes(self, layers: Sequence[str]) -> bool:
        try:
            lowered = self._lowering.lower(layers)
        except UnsupportedError:  # Nothing would be left in 16 bits.
            return False
        return not self.judge(lowered.model).problems

    def summary(self) -> str:
        precision, count = self._lowering.precision, len(self._used_tf32)
        if not count:
            return f"Repair found no layer to keep in fp32 that would leave any in {precision}."
        modes = ["with" if tf32 else "without" for tf32 in dict.fromkeys(self._used_tf32)]
        tried = (
            f"Repair tried {count} choice{'s' if count > 1 else ''} of layers to keep in fp32, "
            f"{' and '.join(modes)} TF32, and none passed."
        )
        if self.closest and self.closest.problems:
            return f"{tried} In the closest: {self.closest.problems[0]}"
        return tried


def _has_long_matmuls(lowering: Lowering) -> bool:
    model = lowering.source
    return lowering.half == "fp16" and bool(widenable(model, long_sums(model, FLOAT)))


def _unseen_hazards(lowering: Lowering, validator: Validator) -> list[str]:
    """Lowering saw only the calibration samples at the usual shape, and others may go higher."""
    model, peaks = lowering.flat, evaluation_peaks(lowering, validator)
    found = {
        *hazards.out_of_range(model, peaks, lowering.half),
        *hazards.wide_angles(model, peaks, lowering.is_short),
    }
    known = {*lowering.out_of_range, *lowering.needing_digits, *lowering.kept_fp32}
    own = (node.name for node in nodes(lowering.source.graph))
    return [name for name in own if name in found and name not in known]


def _count_that_leaves(share: float, order: Sequence[str], errors: Mapping[str, float]) -> int:
    """How many layers must be kept for the rest to add this share of the error, in squares."""
    squares = [min(errors[layer], 1) ** 2 for layer in order]
    wanted = (1 - share**2) * sum(squares)
    return 1 + sum(total < wanted for total in accumulate(squares))
