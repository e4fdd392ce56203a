"""Trying recipes for real, several at once: on the GPU or, with none, by emulation."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.build.program import build_model
from trtforge.compiler.graph import files
from trtforge.compiler.precision.emulate import emulator
from trtforge.core.config.recipe import Recipe
from trtforge.core.config.timing import Benchmark
from trtforge.core.errors import GraphError, UnsupportedError
from trtforge.core.isolation import CrashError, HangError, Isolated
from trtforge.core.logs import log
from trtforge.core.precisions import CALIBRATED
from trtforge.core.records.hardware import BuildSettings
from trtforge.core.records.search import Trial
from trtforge.core.samples import Infer
from trtforge.core.stored import digest
from trtforge.core.tensors import Arrays
from trtforge.evaluate.benchmark.gpu import LOADS, ROUNDS, time_in_turns, time_on_gpu
from trtforge.evaluate.benchmark.statistics import undisturbed
from trtforge.evaluate.gpu_work import on_gpu
from trtforge.evaluate.search import repair
from trtforge.evaluate.search.recipes import GraphFromRecipe
from trtforge.evaluate.search.repair_16_bit import find_repair
from trtforge.evaluate.validate.emulation import EmulatedBackend
from trtforge.evaluate.validate.engine import engine_witness
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.held_out import HeldOut
from trtforge.evaluate.validate.validator import Recording, Validator
from trtforge.evaluate.validate.witnesses import emulated_witness
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.program import Program, driven
from trtforge.runtime.tensorrt.profiles import shapes_for

SHORT = Benchmark(duration_s=0.5)
# Of one batch, to see that it gives the same outputs. Validation makes thousands for the winner.
REPEATS = 10
# These end a trial, and not the search. Running out of memory is none of them.
SETBACKS = (UnsupportedError, GraphError)


@dataclasses.dataclass
class Workshop:
    """All that one trial needs."""

    graphs: GraphFromRecipe
    held_out: HeldOut
    batch_range: tuple[int, int]
    settings: BuildSettings
    timed: bool
    scratch: Path
    model: str = "model"
    """The model's name. Trials share compiled kernels under it, and with the engine that wins."""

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

    def folder(self, recipe: Recipe) -> Path:
        """Where a recipe's engine is kept for the final race."""
        return self.scratch / digest(str(recipe))

    def repaired(self, recipe: Recipe, seconds: float) -> Recipe | None:
        """The recipe with as little kept in fp32 as passes.

        It keeps TF32, since an engine without it could not be timed beside the others.
        """
        deadline, lowering = time.monotonic() + seconds, self.graphs.lowering(recipe)

        def judge(model: ModelProto) -> Accuracy:
            with tempfile.TemporaryDirectory() as scratch:
                model = self.graphs.taking_input_type(model)
                return self._judge(recipe, model, Path(scratch, "engine"))[0]

        failed = judge(lowering.lower().model)
        searching = lowering, self._validator(recipe), failed, judge, deadline - time.monotonic()
        found = find_repair(*searching, log.info, needs_tf32=True)
        changes = {"keep_fp32": found.layers, "fp32_sums": found.fp32_sums}
        return None if found.layers is None else recipe.model_copy(update=changes)

    def _measure(self, recipe: Recipe) -> tuple[Accuracy, float | None]:
        if reason := self.graphs.cannot_gain(recipe):
            raise UnsupportedError(reason)
        lowered, _ = self.graphs.make(recipe, self.held_out.for_scales)
        return self._judge(recipe, lowered.model, self.folder(recipe))

    def _validator(self, recipe: Recipe) -> Validator:
        judges = self.held_out.unseen if recipe.precision in CALIBRATED else self.held_out.all
        return judges.for_recipe(recipe.precision)

    def _judge(
        self, recipe: Recipe, model: ModelProto, folder: Path
    ) -> tuple[Accuracy, float | None]:
        validator = self._validator(recipe)
        validator.interface = interface = self.graphs.interface
        libraries = self.graphs.plain.settings.onnxruntime_ops
        manifest = Manifest(
            model=self.model,
            precision="auto",
            recipe=recipe,
            settings=self.settings.at_level(recipe.optimization_level),
            interface=interface.served,
            batch_range=self.batch_range,
            shapes=shapes_for(interface.served, *self.batch_range),
        )
        folder.mkdir()
        with tempfile.TemporaryDirectory() as scratch:
            graph = files.save(model, Path(scratch))
            build_model(graph, manifest, folder)
            manifest.seal(folder, libraries)
            manifest.save(folder)
            if self.timed:
                job = (_record_and_time, folder, validator, Path(scratch))
                recording, ms = on_gpu(self.settings.target, *job)
                witness = engine_witness(graph, manifest, libraries)
                return validator.judge_recording(recording, witness), ms
        if interface.has_host_parts:
            infer: Infer = EmulatedBackend(folder, manifest, model, libraries).program().run
        else:
            infer = driven(interface, emulator(model, True, libraries))
        witness = emulated_witness(lambda: model, True, libraries)
        return validator.measure(lambda feed: infer(interface.typed(feed)), witness), None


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
        """Time the finalists in turns, loaded anew in each of several processes."""
        shop, target = self._workshop, self._workshop.settings.target
        folders = list(map(shop.folder, recipes))
        feed = dataclasses.replace(shop.held_out.all, interface=shop.graphs.interface).first_feed()
        try:
            loads = [on_gpu(target, _race, folders, feed) for _ in range(LOADS)]
        except SETBACKS:
            return None
        return [[ms for rounds in own for ms in rounds] for own in zip(*loads, strict=True)]

    def rewrites(self) -> list[str]:
        """Those that apply to the model."""
        return self._workshop.graphs.applicable

    def positions(self) -> list[str]:
        """Where a rewrite can be left out."""
        return self._workshop.graphs.positions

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
            validator = held_out.unseen.for_recipe(recipe.precision)
            judge = functools.partial(repair.emulated_accuracy, lowering, validator)
            kept = repair.layers_to_keep(lowering, judge)
            return kept.half if kept else None
        except SETBACKS:
            return None

    def repaired(self, recipe: Recipe, seconds: float) -> Recipe | None:
        """A 16-bit recipe with as little kept in fp32 as makes its engine accurate."""
        try:
            return self._workshop.repaired(recipe, seconds)
        except SETBACKS:
            return None


def _open(folder: Path) -> Program:
    manifest = Manifest.load(folder)
    with gpu_lock(cuda.bus_id(), Use.LOAD, seconds=HANG_S):
        return open_model(folder, manifest)


def _record_and_time(folder: Path, validator: Validator, scratch: Path) -> tuple[Recording, float]:
    """No recipe changes a split model's host parts, so its engines' times are what is compared."""
    loaded = _open(folder)
    with gpu_lock(cuda.bus_id(), Use.RUN, seconds=HANG_S + len(validator.samples)):
        recording = validator.record_engine(loaded.run, scratch, REPEATS)
        loaded.run(validator.first_feed())
    with gpu_lock(cuda.bus_id(), Use.COMPARE, seconds=HANG_S):
        traces = [time_on_gpu([runner], SHORT) for runner in loaded.driver.timed_launches()]
    loaded.keep_kernels()
    return recording, sum(undisturbed(trace.gpu_ms) for trace in traces)


def _race(folders: Sequence[Path], feed: Arrays) -> list[list[float]]:
    models = list(map(_open, folders))
    with gpu_lock(cuda.bus_id(), Use.RUN, seconds=HANG_S):
        for loaded in models:
            loaded.run(feed)
    groups = [each.driver.timed_launches() for each in models]
    runners = [runner for group in groups for runner in group]
    with gpu_lock(cuda.bus_id(), Use.COMPARE, seconds=HANG_S):
        times = iter(time_in_turns(runners, ROUNDS // LOADS, undisturbed))
    return [list(map(sum, zip(*(next(times) for _ in group), strict=True))) for group in groups]
