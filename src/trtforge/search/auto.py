"""The search for the fastest recipe that is accurate: one change at a time, keeping each gain."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trtforge.benchmark.statistics import NOISE
from trtforge.config.params import QUANTIZED, Recipe, Rewrite
from trtforge.search.record import Attempt, Search

FINALISTS = 3
HIGHEST_LEVEL = 5
RACE_SHARE = 0.1  # Of the time, kept back for the finalists.


class Bench(Protocol):
    def attempt(self, recipe: Recipe) -> Attempt:
        """Build, validate and time. An accurate one has the fate `slower` until it wins."""

    def race(self, recipes: Sequence[Recipe]) -> list[list[float]] | None:
        """For each recipe, its time in every round. None if they cannot run side by side."""

    def rewrites(self) -> list[Rewrite]:
        """Those that apply to the model."""

    def groups(self, recipe: Recipe) -> list[list[str]]:
        """The quantised layers, in groups of like shape, the group with the most work first."""

    def layers_to_keep(self, recipe: Recipe) -> list[str] | None:
        """Those whose keeping at 16 bits makes the recipe accurate."""


def search(
    bench: Bench,
    precisions: Sequence[str],
    seconds: float,
    clock: Callable[[], float] = time.monotonic,
) -> Search:
    """If no recipe is accurate, the first that builds is chosen, for validation to fail."""
    run = _Run(bench, clock() + seconds * (1 - RACE_SHARE), clock)
    halves = [precision for precision in precisions if precision not in QUANTIZED]
    quantized = [precision for precision in precisions if precision in QUANTIZED]
    # The last are for a source that is quantised already, and so builds at nothing else.
    for precision in (*halves, "tf32", *quantized):
        if run.best is None:
            run.attempt(Recipe.model_validate({"precision": precision}))
    if run.best is None:
        built = [each for each in run.attempts if each.fate == "inaccurate"] or run.attempts
        return Search(recipe=built[0].recipe, attempts=run.attempts)
    if run.best.latency_ms is not None and run.best.recipe.precision not in QUANTIZED:
        run.improve(halves, quantized)
    winner = _final(bench, run.attempts)
    winner.fate = "chosen"
    return Search(recipe=winner.recipe, attempts=run.attempts)


class _Run:
    def __init__(self, bench: Bench, deadline: float, clock: Callable[[], float]) -> None:
        self.bench, self.deadline, self.clock = bench, deadline, clock
        self.attempts: list[Attempt] = []
        self.best: Attempt | None = None

    @property
    def recipe(self) -> Recipe:
        return self.best.recipe if self.best else Recipe()

    @property
    def has_time(self) -> bool:
        return self.clock() + max(each.seconds for each in self.attempts) < self.deadline

    def attempt(self, recipe: Recipe, may_overrun: bool = False) -> Attempt:
        if tried := next((each for each in self.attempts if each.recipe == recipe), None):
            return tried
        if self.best and not (self.clock() < self.deadline if may_overrun else self.has_time):
            result = Attempt(recipe=recipe, fate="out of time")
        else:
            started = self.clock()
            result = self.bench.attempt(recipe)
            result.seconds = self.clock() - started
        self.attempts.append(result)
        if result.fate == "slower" and (self.best is None or self.is_faster(result)):
            self.best = result
        return result

    def is_faster(self, result: Attempt) -> bool:
        return self.best is not None and _beaten(self.best, result)

    def improve(self, halves: Sequence[str], quantized: Sequence[str]) -> None:
        """The changes that usually gain most come first, because time may run out."""
        rewrites = self.bench.rewrites()
        self.attempt(_changed(self.recipe, rewrites=rewrites), may_overrun=True)
        for name in reversed(rewrites):
            toggled = {*self.recipe.rewrites} ^ {name}
            self.attempt(_changed(self.recipe, rewrites=[n for n in rewrites if n in toggled]))
        for precision in halves:
            self.attempt(_changed(self.recipe, precision=precision))
        in_16_bits = self.recipe
        for precision in quantized:
            self._quantize(_changed(in_16_bits, precision=precision))
        self.attempt(_changed(self.recipe, optimization_level=HIGHEST_LEVEL))

    def _quantize(self, whole: Recipe) -> None:
        """Every layer; then, if that is fast but inaccurate, a repair; then group by group."""
        result = self.attempt(whole)
        if result.fate in ("unsupported", "out of time"):
            return
        sensitive: list[str] = []
        if result.fate == "inaccurate" and self.is_faster(result) and self.has_time:
            sensitive = self.bench.layers_to_keep(whole) or []
            self.attempt(_changed(whole, keep_16bit=sensitive))
        groups = self.bench.groups(whole)
        layers = [layer for group in groups for layer in group]
        # From whichever end is ahead: take groups out of 8 bits, or put them in.
        ahead = self.recipe.precision == whole.precision
        kept = set(self.recipe.keep_16bit if ahead else layers)
        for group in reversed(groups) if ahead else groups:
            keep = (kept | {*group} if ahead else kept - {*group}) | {*sensitive}
            if keep.issuperset(layers):
                continue
            names = [name for name in dict.fromkeys([*sensitive, *layers]) if name in keep]
            if self.attempt(_changed(whole, keep_16bit=names)) is self.best:
                kept = keep


def _beaten(attempt: Attempt, rival: Attempt) -> bool:
    ours, theirs = attempt.latency_ms, rival.latency_ms
    return bool(ours and theirs and theirs * (1 + NOISE) < ours)


def _changed(recipe: Recipe, **changes: Any) -> Recipe:
    return recipe.model_copy(update=changes)


def _final(bench: Bench, attempts: Sequence[Attempt]) -> Attempt:
    """The earliest, and so the plainest, recipe that the fastest does not beat beyond noise."""
    accurate = [each for each in attempts if each.fate == "slower"]
    fastest = sorted(accurate, key=lambda each: each.latency_ms or 0)[:FINALISTS]
    finalists = [each for each in accurate if each is accurate[0] or each in fastest]
    if len(finalists) == 1:
        return finalists[0]
    rounds = bench.race([each.recipe for each in finalists])
    if rounds is None:
        for each in finalists:
            each.reason = "The finalists could not be timed in turns."
        return next(each for each in finalists if not _beaten(each, fastest[0]))
    leader, tied = min(rounds, key=statistics.median), []
    for each, times in zip(finalists, rounds, strict=True):
        each.alternated_ms = statistics.median(times)
        ratios = [ours / theirs for ours, theirs in zip(times, leader, strict=True)]
        lower_quartile, median, _ = statistics.quantiles(ratios)
        if median <= 1 + NOISE or lower_quartile <= 1:
            each.fate = "within noise"
            tied.append(each)
    return tied[0]
