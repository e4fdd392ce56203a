"""Trying recipes for real: engines on the GPU or, with none, accuracy alone by emulation."""

import dataclasses
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path

from trtforge.benchmark.gpu import time_in_turns, time_on_gpu
from trtforge.config.params import Benchmark, Recipe, Rewrite
from trtforge.config.settings import BuildSettings, Target
from trtforge.engine import cuda
from trtforge.engine.build import Shapes, build_safely
from trtforge.engine.lock import gpu_lock
from trtforge.engine.manifest import ENGINE
from trtforge.engine.plan import Plan
from trtforge.engine.runner import Runner
from trtforge.errors import UnsupportedError
from trtforge.graph import files
from trtforge.graph.session import GraphError
from trtforge.isolation import CrashError, isolated
from trtforge.precision.emulate import emulator
from trtforge.search import repair
from trtforge.search.recipes import Maker
from trtforge.search.record import Attempt
from trtforge.validate.findings import Accuracy
from trtforge.validate.trial import Trial

SHORT = Benchmark(duration_s=0.5)
# These end a trial, and not the search. Running out of memory is none of them.
SETBACKS = (UnsupportedError, GraphError, CrashError, cuda.CudaError)


@dataclasses.dataclass
class EngineBench:
    maker: Maker
    trial: Trial
    shapes: Shapes
    settings: BuildSettings
    has_gpu: bool
    scratch: Path
    _engines: dict[str, Path] = dataclasses.field(default_factory=dict)
    _typed: Trial | None = None

    def attempt(self, recipe: Recipe) -> Attempt:
        try:
            accuracy, ms = self._measure(recipe)
        except SETBACKS as error:
            return Attempt(recipe=recipe, fate="unsupported", reason=" ".join(str(error).split()))
        return Attempt(
            recipe=recipe,
            fate="inaccurate" if accuracy.problems else "slower",
            reason=" ".join(accuracy.problems),
            relative_error=accuracy.relative_error,
            latency_ms=ms,
        )

    def race(self, recipes: Sequence[Recipe]) -> list[list[float]] | None:
        engines = [self._engines[str(recipe)] for recipe in recipes]
        try:
            return isolated("TensorRT", _race, engines, self.settings.target, self._typed)
        except SETBACKS:
            return None

    def rewrites(self) -> list[Rewrite]:
        return self.maker.applicable()

    def groups(self, recipe: Recipe) -> list[list[str]]:
        try:
            return self.maker.groups(recipe)
        except SETBACKS:
            return []

    def layers_to_keep(self, recipe: Recipe) -> list[str] | None:
        lowering = self.maker.lowering(recipe)
        judge = functools.partial(repair.emulated_accuracy, lowering, self.trial)
        try:
            return repair.layers_to_keep(lowering, judge)
        except SETBACKS:
            return None

    def _measure(self, recipe: Recipe) -> tuple[Accuracy, float | None]:
        lowered, interface = self.maker.make(recipe)
        self._typed = trial = dataclasses.replace(self.trial, interface=interface)
        engine = self._engines[str(recipe)] = self.scratch / f"{len(self._engines)}.{ENGINE}"
        graph = files.save(lowered.model, self.scratch / "graph")
        build_safely(graph, self.shapes, self.settings.following(recipe), True, engine)
        if self.has_gpu:
            return isolated("TensorRT", _validate_and_time, engine, self.settings.target, trial)
        session = emulator(lowered.model, True, self.maker.plain.settings.onnxruntime_ops)
        return trial.measure(lambda feed: session(interface.typed(feed))), None


def _open(engine: Path, target: Target) -> Runner:
    plugins = map(Path, target.plugins)
    return Runner(Plan(engine.read_bytes(), target.runtime, True, plugins, f"trial {engine.name}"))


def _validate_and_time(engine: Path, target: Target, trial: Trial) -> tuple[Accuracy, float]:
    with gpu_lock(cuda.bus_id(), exclusive=False):
        runner = _open(engine, target)
        accuracy = trial.judge_engine(runner.run)
        runner.run(trial.first_feed())
    with gpu_lock(cuda.bus_id(), exclusive=True):
        trace = time_on_gpu([runner], SHORT)
    runner.plan.keep_kernels()
    return accuracy, statistics.median(trace.gpu_ms)


def _race(engines: Sequence[Path], target: Target, trial: Trial) -> list[list[float]]:
    with gpu_lock(cuda.bus_id(), exclusive=True):
        runners = [_open(engine, target) for engine in engines]
        for runner in runners:
            runner.run(trial.first_feed())
        return time_in_turns(runners)
