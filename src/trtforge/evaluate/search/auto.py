"""The search for the fastest recipe that is accurate.

It climbs: every recipe that is one change away from the best so far is tried, side by side, and the
gains are then combined.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

from trtforge.core.config.recipe import Recipe
from trtforge.core.logs import log
from trtforge.core.precisions import QUANTIZED
from trtforge.core.records.search import Search, Trial
from trtforge.evaluate.benchmark.statistics import NOISE
from trtforge.evaluate.search.positions import toggled

FINALISTS = 3
HIGHEST_LEVEL = 5
RACE_SHARE = 0.1  # Of the time, kept back for the finalists.
LOADS_DIFFER = 0.05  # By this share at most, the times of one engine on a quiet GPU.


class Trials(Protocol):
    """Where recipes are tried."""

    @property
    def width(self) -> int:
        """How many can be tried at once."""

    @property
    def timed(self) -> bool:
        """Whether there is a GPU to time them on."""

    @property
    def has_levels(self) -> bool:
        """Whether another optimisation level gives another engine."""

    def start(self, recipe: Recipe, seconds: float | None) -> "Future[Trial]":
        """Build, validate and time, or give up after `seconds`.

        An accurate one has the fate `slower` until it wins.
        """

    def race(self, recipes: Sequence[Recipe]) -> list[list[float]] | None:
        """For each recipe, its time in every round. None if they cannot run side by side."""

    def rewrites(self) -> list[str]:
        """Those that apply to the model."""

    def positions(self) -> list[str]:
        """Where a rewrite that applies in several can be left out, such as `split 7x7`."""

    def groups(self, recipe: Recipe) -> list[list[str]]:
        """The quantised layers, in groups of like shape, the group with the most work first."""

    def layers_to_keep(self, recipe: Recipe) -> list[str] | None:
        """Those whose keeping at 16 bits makes the recipe accurate."""

    def repaired(self, recipe: Recipe, seconds: float) -> Recipe | None:
        """A 16-bit recipe with as little kept in fp32 as makes it accurate."""


def search(
    trials: Trials,
    precisions: Sequence[str],
    seconds: float,
    clock: Callable[[], float] = time.monotonic,
    repairs: bool = False,
) -> Search:
    """If no recipe is accurate, the closest that builds is chosen, for validation to fail.

    Where validation `repairs`, it is the closest at 16 bits, since only those can be repaired.
    The search then makes a repair of its own where only tf32 is accurate, which is far slower.
    """
    run = _Run(trials, clock() + seconds * (1 - RACE_SHARE), clock)
    halves = [precision for precision in precisions if precision not in QUANTIZED]
    quantized = [precision for precision in precisions if precision in QUANTIZED]
    # The last are for a source that is quantised already, and so builds at nothing else.
    plain = [Recipe(precision=precision) for precision in (*halves, "tf32", *quantized)]
    if trials.timed and trials.width > 1 and halves:
        # The first is nearly always accurate, so idle cores go on as if it were.
        run.start_early(plain[: len(halves)], overruns=len(halves))
        run.start_early(run.first_wave(plain[0], halves, quantized), overruns=1)
        # The rewrites one by one show the way if all of them together do not build.
        run.start_early(run.neighbours(plain[0], halves))
    for recipe in plain:
        if run.best is None:
            run.try_all([recipe])
    if run.best and run.best.latency_ms is not None and run.best.recipe.precision not in QUANTIZED:
        if repairs and halves and run.best.recipe.precision == "tf32":
            run.repair(Recipe(precision="fp16" if "fp16" in halves else halves[0]))
        run.improve(run.best.recipe, halves, quantized)
    tried = run.finish()
    if run.best is None:
        built = [each for each in tried if each.fate == "inaccurate"] or tried
        repairable = [each for each in built if each.recipe.precision in halves and repairs]
        closest = min(repairable or built, key=lambda each: each.relative_error or float("inf"))
        return Search(recipe=closest.recipe, trials=tried)
    winner = _final(trials, tried)
    winner.fate = "chosen"
    return Search(recipe=winner.recipe, trials=tried, cut_short=run.cut_short)


class _Run:
    def __init__(self, trials: Trials, deadline: float, clock: Callable[[], float]) -> None:
        self.trials, self.deadline, self.clock = trials, deadline, clock
        self.started: dict[str, Future[Trial]] = {}
        self.tried: dict[str, Trial] = {}
        self.best: Trial | None = None
        self.cut_short = False

    def start_early(self, recipes: Iterable[Recipe], overruns: int = 0) -> None:
        for number, recipe in enumerate(recipes):
            if str(recipe) not in self.started and len(self._running()) < self.trials.width:
                self._start(recipe, may_overrun=number < overruns)

    def try_all(self, recipes: Sequence[Recipe], overruns: int = 0) -> list[Trial]:
        """The first `overruns` are tried to the end, however little time is left."""
        for number, recipe in enumerate(recipes):
            if str(recipe) in self.started or str(recipe) in self.tried:
                continue
            while len(running := self._running()) >= self.trials.width:
                wait(running, return_when=FIRST_COMPLETED)
            may_overrun = self.best is None or number < overruns
            if may_overrun or self._has_time():
                self._start(recipe, may_overrun)
            else:
                self.tried[str(recipe)] = Trial(recipe=recipe, fate="out of time")
                self.cut_short = True
        return [self._result(str(recipe)) for recipe in recipes]

    def finish(self) -> list[Trial]:
        for name in self.started:
            self._result(name)
        return list(self.tried.values())

    def first_wave(
        self, plain: Recipe, halves: Sequence[str], quantized: Sequence[str]
    ) -> list[Recipe]:
        """All the rewrites together usually gain most, so the climb starts from there."""
        rewritten = _changed(plain, rewrites=self.trials.rewrites())
        in_8_bits = [_changed(rewritten, precision=precision) for precision in quantized]
        return [rewritten, *self.neighbours(rewritten, halves), *in_8_bits]

    def repair(self, plain: Recipe) -> None:
        """Layers are kept by name, so the rewrites come first."""
        (rewritten,) = self.try_all([_changed(plain, rewrites=self.trials.rewrites())], overruns=1)
        if rewritten.fate == "inaccurate":
            repaired = self.trials.repaired(rewritten.recipe, self.deadline - self.clock())
            self.try_all([repaired] if repaired else [], overruns=1)

    def improve(self, plain: Recipe, halves: Sequence[str], quantized: Sequence[str]) -> None:
        # 8-bit trials take far longer, so the climb goes on while they run.
        wave = self.first_wave(plain, halves, quantized)
        centre, *others = self.try_all(wave[: len(wave) - len(quantized)], overruns=1)
        self.try_all([each for each in self.neighbours(plain, halves) if str(each) in self.started])
        while (leader := self._fastest(lambda precision: precision not in QUANTIZED)) is not centre:
            gains = [
                each.recipe
                for each in others
                if each.fate == "slower" and each.recipe.precision not in QUANTIZED
                if _beaten(centre, each)
            ]
            together = [_combined(centre.recipe, gains, self.trials.rewrites())] if gains else []
            self.try_all(together)
            centre = self._fastest(lambda precision: precision not in QUANTIZED)
            others = self.try_all(self.neighbours(centre.recipe, halves))
        leader = self._position_by_position(leader)
        around = "fp16" if "fp16" in halves else leader.recipe.precision
        for precision in quantized:
            self._quantize(_changed(leader.recipe, precision=precision), around)

    def neighbours(self, recipe: Recipe, halves: Sequence[str]) -> list[Recipe]:
        order = self.trials.rewrites()
        changed = ({*recipe.rewrites} ^ {name} for name in reversed(order))
        levels = [None if recipe.optimization_level else HIGHEST_LEVEL] * self.trials.has_levels
        return [
            *(_changed(recipe, rewrites=[n for n in order if n in names]) for names in changed),
            *(_changed(recipe, precision=other) for other in halves if other != recipe.precision),
            *(_changed(recipe, optimization_level=level) for level in levels),
        ]

    def _position_by_position(self, leader: Trial) -> Trial:
        """Each position alone is turned on or off, and then all those at which that gained."""
        positions, order = self.trials.positions(), self.trials.rewrites()
        alone = self.try_all(
            [toggled(leader.recipe, [position], positions, order) for position in positions]
        )
        pairs = zip(positions, alone, strict=True)
        if gains := [p for p, each in pairs if each.fate == "slower" and _beaten(leader, each)]:
            self.try_all([toggled(leader.recipe, gains, positions, order)])
        return self._fastest(lambda precision: precision not in QUANTIZED)

    def _quantize(self, whole: Recipe, around: str) -> None:
        """Every layer; then, if that is fast but inaccurate, a repair; then group by group."""
        (result,) = self.try_all([whole])
        if result.fate in ("unsupported", "out of time"):
            return
        if not self._has_time():
            self.cut_short = True
            return
        sensitive: list[str] = []
        if result.fate == "inaccurate" and self.best and _beaten(self.best, result):
            sensitive = self.trials.layers_to_keep(whole) or []
        groups = self.trials.groups(whole)
        layers = [layer for group in groups for layer in group]

        def with_only(chosen: Sequence[list[str]]) -> list[Recipe]:
            quantized = {layer for group in chosen for layer in group} - {*sensitive}
            keep = [name for name in dict.fromkeys([*sensitive, *layers]) if name not in quantized]
            return [_changed(whole, keep_16bit=keep)] if quantized else []

        # Each group alone in 8 bits, against the fp16 around it; then those that gained, together.
        alone = [(group, recipe) for group in groups for recipe in with_only([group])]
        with_none = _changed(whole, precision=around)
        base, *results = self.try_all([with_none, *(each for _, each in alone), *with_only(groups)])
        pairs = zip(alone, results, strict=False)
        self.try_all(
            with_only([g for (g, _), r in pairs if r.fate == "slower" and _beaten(base, r)])
        )

    def _fastest(self, among: Callable[[str], bool]) -> Trial:
        """Of the accurate trials, the earliest that no later one beats beyond noise."""
        best, *later = (
            each
            for each in self.tried.values()
            if each.fate == "slower" and among(each.recipe.precision)
        )
        for each in later:
            best = each if _beaten(best, each) else best
        return best

    def _start(self, recipe: Recipe, may_overrun: bool) -> None:
        seconds = None if may_overrun else max(self.deadline - self.clock(), 0.01)
        self.started[str(recipe)] = self.trials.start(recipe, seconds)

    def _running(self) -> list["Future[Trial]"]:
        return [future for future in self.started.values() if not future.done()]

    def _has_time(self) -> bool:
        lengths = [future.result().seconds for future in self.started.values() if future.done()]
        return self.clock() + statistics.median(lengths or [0]) < self.deadline

    def _result(self, name: str) -> Trial:
        if name not in self.tried:
            trial = self.tried[name] = self.started[name].result()
            timing = f"{trial.latency_ms:.3f} ms" if trial.latency_ms else "accurate"
            log.info(f"Tried {name}: {timing if trial.fate == 'slower' else trial.fate}.")
            self.cut_short |= trial.fate == "out of time"
            if trial.fate == "slower":
                self.best = self._fastest(lambda precision: True)
        return self.tried[name]


def _beaten(trial: Trial, rival: Trial) -> bool:
    ours, theirs = trial.latency_ms, rival.latency_ms
    return bool(ours and theirs and theirs * (1 + NOISE) < ours)


def _changed(recipe: Recipe, **changes: Any) -> Recipe:
    return recipe.model_copy(update=changes)


def _combined(centre: Recipe, neighbours: Sequence[Recipe], order: Sequence[str]) -> Recipe:
    """`centre`, with the change that each of its neighbours makes."""
    changed = {name for each in neighbours for name in {*each.rewrites} ^ {*centre.rewrites}}
    changes = {key: v for each in neighbours for key, v in each if v != getattr(centre, key)}
    changes["rewrites"] = [name for name in order if name in {*centre.rewrites} ^ changed]
    return _changed(centre, **changes)


def _final(trials: Trials, tried: Sequence[Trial]) -> Trial:
    """The earliest, and so the plainest, recipe that the fastest does not beat beyond noise."""
    accurate = [each for each in tried if each.fate == "slower"]
    fastest = sorted(accurate, key=lambda each: each.latency_ms or 0)[:FINALISTS]
    finalists = [each for each in accurate if each is accurate[0] or each in fastest]
    if len(finalists) == 1:
        return finalists[0]
    rounds = trials.race([each.recipe for each in finalists])
    if rounds is None:
        for each in finalists:
            each.reason = "The finalists could not be timed in turns."
        return next(each for each in finalists if not _beaten(each, fastest[0]))
    for each, times in zip(finalists, rounds, strict=True):
        each.alternated_ms = statistics.median(times)
    rounds = list(map(_undisturbed, finalists, rounds))
    leader, tied = min(rounds, key=statistics.median), []
    for each, times in zip(finalists, rounds, strict=True):
        ratios = [ours / theirs for ours, theirs in zip(times, leader, strict=True)]
        lower_quartile, median, _ = statistics.quantiles(ratios)  # A load is a third of them.
        if median <= 1 + NOISE or lower_quartile <= 1:
            each.fate = "within noise"
            tied.append(each)
    return tied[0]


def _undisturbed(trial: Trial, rounds: Sequence[float]) -> list[float]:
    """Other work on the GPU can slow most of a finalist's rounds, and never speeds one up."""
    most = (1 + LOADS_DIFFER) * min(trial.latency_ms or math.inf, *rounds)
    return [min(ms, most) for ms in rounds]
