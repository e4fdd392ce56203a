"""Trying recipes for real, several at once: on the GPU or, with none, by emulation."""

import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from trtforge.benchmark.gpu import time_in_turns, time_on_gpu
from trtforge.config.recipe import Recipe, Rewrite
from trtforge.config.timing import Benchmark
from trtforge.engine import cuda
from trtforge.engine.build import Shapes, build_safely
from trtforge.engine.gpu_work import on_gpu
from trtforge.engine.lock import HANG_S, gpu_lock
from trtforge.engine.plan import Plan
from trtforge.engine.runner import Runner
from trtforge.engine.settings import BuildSettings, Target
from trtforge.errors import GraphError, UnsupportedError
from trtforge.graph import files
from trtforge.isolation import CrashError, HangError, Isolated
from trtforge.precision.emulate import emulator
from trtforge.precisions import CALIBRATED
from trtforge.search import repair
from trtforge.search.recipes import GraphFromRecipe
from trtforge.search.record import Trial
from trtforge.stored import digest, sha256
from trtforge.tensors import Arrays
from trtforge.validate.findings import Accuracy
from trtforge.validate.held_out import HeldOut
from trtforge.validate.validator import Recording, Validator

SHORT = Benchmark(duration_s=0.5)
# These end a trial, and not the search. Running out of memory is none of them.
SETBACKS = (UnsupportedError, GraphError)


@dataclasses.dataclass
class Workshop:
    """All that one trial needs."""

    graphs: GraphFromRecipe
    held_out: HeldOut
    shapes: Shapes
    settings: BuildSettings
    timed: bool
    scratch: Path

    def try_recipe(self, recipe: Recipe) -> Trial:
        """Lower, build, validate and time."""
        started = time.monotonic()
        try:
            accuracy, ms = self._measure(recipe)
        except SETBACKS as error:
            trial = Trial(recipe=recipe, fate="unsupported", reason=" ".join(str(error).split()))
        else:
            trial = Trial(
                recipe=recipe,
                fate="inaccurate" if accuracy.problems else "slower",
                reason=" ".join(accuracy.problems),
                relative_error=accuracy.relative_error,
                latency_ms=ms,
            )
        trial.seconds = time.monotonic() - started
        return trial

    def engine(self, recipe: Recipe) -> Path:
        """Where a recipe's engine is kept for the final race."""
        return self.scratch / f"{digest(str(recipe))}.engine"

    def _measure(self, recipe: Recipe) -> tuple[Accuracy, float | None]:
        lowered, interface = self.graphs.make(recipe, self.held_out.for_scales)
        judges = self.held_out.unseen if recipe.precision in CALIBRATED else self.held_out.all
        validator, engine = dataclasses.replace(judges, interface=interface), self.engine(recipe)
        settings = self.settings.at_level(recipe.optimization_level)
        with tempfile.TemporaryDirectory() as scratch:
            build_safely(
                files.save(lowered.model, Path(scratch)), self.shapes, settings, True, engine
            )
            if self.timed:
                job = (_record_and_time, engine, settings.target, validator, Path(scratch))
                recording, ms = on_gpu(settings.target, *job)
                return validator.judge_recording(recording), ms
        session = emulator(lowered.model, True, self.graphs.plain.settings.onnxruntime_ops)
        return validator.measure(lambda feed: session(interface.typed(feed))), None


class ParallelTrials:
    """Each recipe is lowered and built in a process of its own. Only timings take turns."""

    def __init__(self, workshop: Workshop, width: int) -> None:
        self._workshop, self._calls = workshop, list[Isolated[Trial]]()
        self.width, self.timed = width, workshop.timed
        self.has_levels = workshop.settings.target.runtime.has_levels

    def close(self) -> None:
        """End the trials that are still running."""
        for call in self._calls:
            call.stop()

    def start(self, recipe: Recipe, seconds: float | None) -> "Future[Trial]":
        """A trial is forked from here, so it starts with the graphs that are made already."""
        started, trial = time.monotonic(), Future[Trial]()

        def settle(call: "Future[Trial]") -> None:
            error, spent = call.exception(), time.monotonic() - started
            if isinstance(error, HangError):
                trial.set_result(Trial(recipe=recipe, fate="out of time", seconds=spent))
            elif isinstance(error, CrashError):
                reason = " ".join(str(error).split())
                trial.set_result(Trial(recipe=recipe, fate="unsupported", reason=reason))
            elif error:
                trial.set_exception(error)
            else:
                trial.set_result(call.result())

        self._calls.append(Isolated("a trial", self._workshop.try_recipe, recipe, seconds=seconds))
        self._calls[-1].add_done_callback(settle)
        return trial

    def race(self, recipes: Sequence[Recipe]) -> list[list[float]] | None:
        """Time the finalists in turns."""
        shop, target = self._workshop, self._workshop.settings.target
        engines = list(map(shop.engine, recipes))
        feed = dataclasses.replace(shop.held_out.all, interface=shop.graphs.interface).first_feed()
        try:
            return on_gpu(target, _race, engines, target, feed)
        except SETBACKS:
            return None

    def rewrites(self) -> list[Rewrite]:
        """Those that apply to the model."""
        return self._workshop.graphs.applicable

    def groups(self, recipe: Recipe) -> list[list[str]]:
        """The quantised layers, in groups of like shape."""
        try:
            return self._workshop.graphs.groups(recipe, self._workshop.held_out.for_scales)
        except SETBACKS:
            return []

    def layers_to_keep(self, recipe: Recipe) -> list[str] | None:
        """Those whose keeping at 16 bits makes the recipe accurate in emulation."""
        held_out = self._workshop.held_out
        try:
            lowering = self._workshop.graphs.lowering(recipe, held_out.for_scales)
            judge = functools.partial(repair.emulated_accuracy, lowering, held_out.unseen)
            return repair.layers_to_keep(lowering, judge)
        except SETBACKS:
            return None


def _open(engine: Path, target: Target) -> Runner:
    plugins = map(Path, target.plugins)
    return Runner(Plan(engine.read_bytes(), target.runtime, True, plugins, sha256(engine)))


def _record_and_time(
    engine: Path, target: Target, validator: Validator, folder: Path
) -> tuple[Recording, float]:
    with gpu_lock(cuda.bus_id(), exclusive=False, seconds=HANG_S + len(validator.samples)):
        runner = _open(engine, target)
        recording = validator.record_engine(runner.run, folder)
        runner.run(validator.first_feed())
    with gpu_lock(cuda.bus_id(), exclusive=True, seconds=HANG_S):
        trace = time_on_gpu([runner], SHORT)
    runner.plan.keep_kernels()
    return recording, statistics.median(trace.gpu_ms)


def _race(engines: Sequence[Path], target: Target, feed: Arrays) -> list[list[float]]:
    with gpu_lock(cuda.bus_id(), exclusive=False, seconds=HANG_S):
        runners = [_open(engine, target) for engine in engines]
        for runner in runners:
            runner.run(feed)
    with gpu_lock(cuda.bus_id(), exclusive=True, seconds=HANG_S):
        return time_in_turns(runners)
