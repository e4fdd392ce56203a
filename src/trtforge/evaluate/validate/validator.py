"""Put one way of running a model, an engine or an emulation, through every check."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path

from trtforge.core.batching import Interface, join
from trtforge.core.config.limits import Tolerance
from trtforge.core.errors import GraphError, RunError, UnsupportedError
from trtforge.core.records.dataset import EVALUATION, OWN_SIZES, PREPROCESSING
from trtforge.core.samples import Infer, Sample, SampleSet, infer_each
from trtforge.core.tensors import Arrays
from trtforge.evaluate.validate.compare import compare
from trtforge.evaluate.validate.consistency import check_consistency
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.judge import Judge, MainSet
from trtforge.evaluate.validate.noise import NoisyReference
from trtforge.evaluate.validate.prepared import PreparedReference
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.replay import Replay
from trtforge.evaluate.validate.ties import REPLAYED, Batches, Ties, Witness
from trtforge.runtime.drivers import make_driver
from trtforge.tasks import task_class
from trtforge.tasks.task import Task

# NaN in every float type, then huge values. An integer left unwritten differs between runs.
POISONS = (0xFF, 0x7F, 0x7E)
# On a quiet GPU, before the load test. Emulation has no races, and is run once more.
ENGINE_REPEATS = 100
WITH_HELD_OUT = "with_held_out"
RunEngine = Callable[[Arrays, int], Arrays]
"""Takes a feed, and a byte to fill the outputs with first."""


@dataclass
class Recording:
    """A model's outputs for every sample, on disk so that the GPU is free while they are judged."""

    folder: Path
    inconsistencies: list[str]


@dataclass
class Validator:
    """Runs a model on the samples at one batch size, and judges its outputs."""

    dataset: Path
    reference: Path
    interface: Interface
    batch: int
    tolerance: Tolerance
    metric: str | None = None
    prepared: PreparedReference | None = None
    calibrated: bool = False
    """The graph rests on the calibration samples, so those are left out."""
    checks_held_out: bool = False
    """Whether those must pass too, though they give no figure. So they must where they only guided
    a choice, or the engine could pass here, and fail as the cell of its own precision."""
    pads: bool = True
    """Whether every batch must be full, as an engine's must."""
    preprocessing: Path | None = None
    """The folder of the task's files, if it is not the data set's own."""
    ties: Ties | None = None
    """Set while outputs that failed are judged again, with the choices that led to them."""

    def __post_init__(self) -> None:
        self.info = ReferenceInfo.load(self.reference)
        main = self.info.dataset.sets[0]
        self.samples = self.inputs(EVALUATION if main == OWN_SIZES else main)
        """Samples that all have the `opt` shape."""

    def inputs(self, name: str, folder: Path | None = None) -> SampleSet:
        """The samples of a set that may judge this graph, from the data set or another folder."""
        data = self.info.dataset
        most = data.unseen_windows if self.calibrated and name == data.sets[0] else None
        return SampleSet((folder or self.dataset) / name, most)

    @property
    def task(self) -> Task | None:
        """Where its own scores judge the model."""
        preprocessing, folder = (
            self.info.dataset.scoring,
            self.preprocessing or self.dataset / PREPROCESSING,
        )
        return task_class(preprocessing.task)(preprocessing, folder) if preprocessing else None

    @property
    def libraries(self) -> Sequence[str]:
        """Those of ONNX Runtime's custom operators."""
        return self.prepared.libraries if self.prepared else ()

    def for_recipe(self, precision: str) -> "Validator":
        """The same checks, with the limits for an engine that a search made at this precision."""
        return replace(self, tolerance=self.tolerance.for_recipe(precision))

    def first_feed(self, skipped: int = 0) -> Arrays:
        """A batch of real samples, which leaves out the first few if there are enough."""
        samples = self.samples.first(self.batch + skipped)
        samples = samples[skipped:] or samples
        return self.interface.typed(join(self.interface.inputs, samples, self.batch))

    def worst_samples(self, accuracy: Accuracy, count: int, end: str = "") -> list[Arrays]:
        """The samples that came out worst, then the first ones. `end` is one of `other_shapes`."""
        outputs = accuracy.other_shapes[end] if end else accuracy.outputs
        samples = self.inputs(end) if end else self.samples
        wanted = {output.worst_sample for output in outputs.values()}
        worst = [sample.arrays for sample in samples if sample.number in wanted]
        others = (sample.arrays for sample in samples if sample.number not in wanted)
        return list(islice(chain(worst, others), count))

    def worst_feed(self, accuracy: Accuracy) -> Arrays:
        """A batch of those."""
        samples = self.worst_samples(accuracy, self.batch)
        return self.interface.typed(join(self.interface.inputs, samples, self.batch))

    def measure(self, infer: Infer, witness: Witness | None = None) -> Accuracy:
        """The comparison with the reference alone, on the main set."""
        main = self.info.dataset.sets[0]
        with tempfile.TemporaryDirectory() as scratch:
            self._write(main, infer, Path(scratch))
            return self._allowing_ties(lambda each: each._measure(Path(scratch)), witness)

    def judge(self, infer: Infer, repeats: int = 1, witness: Witness | None = None) -> Accuracy:
        """Every check, in one go."""
        with tempfile.TemporaryDirectory() as scratch:
            return self.judge_recording(self.record(infer, Path(scratch), repeats), witness)

    def judge_engine(self, run: RunEngine, witness: Witness | None = None) -> Accuracy:
        """Every check of an engine, in one go."""
        return self.judge(self._poisoning(run), ENGINE_REPEATS, witness)

    def record_engine(
        self, run: RunEngine, folder: Path, repeats: int = ENGINE_REPEATS
    ) -> Recording:
        """The part of an engine's validation that needs the GPU."""
        return self.record(self._poisoning(run), folder, repeats)

    def record(self, infer: Infer, folder: Path, repeats: int = 1) -> Recording:
        """Run every sample, and the checks that need no reference."""
        for name in self.info.dataset.sets:
            self._write(name, infer, folder / name)
        if whole := self._with_held_out:
            whole._write(self.info.dataset.sets[0], infer, folder / WITH_HELD_OUT)
        first, driver = self.samples.first(self.batch + 1), make_driver(self.interface.driver)
        first = list(map(driver.shortened, first)) if repeats == 1 else first
        repeats = math.ceil(repeats / driver.steps)
        infer = self._only_outputs(infer)
        found = check_consistency(infer, first, self.interface, self.batch, self.tolerance, repeats)
        for name in self.info.dataset.sets:
            found = driver.inconsistencies(self.inputs(name), SampleSet(folder / name)) + found
        return Recording(folder, found)

    def judge_recording(self, recording: Recording, witness: Witness | None = None) -> Accuracy:
        """The figures are those of the evaluation set. The problems come from every set.

        Without a `witness`, no tie inside the graph can be seen, and so none is excused.
        """
        return self._allowing_ties(lambda each: each._judge_sets(recording), witness)

    def _allowing_ties(
        self, judge: Callable[["Validator"], Accuracy], witness: Witness | None
    ) -> Accuracy:
        """A selection by the host, and the tokens of a loop, have their own ways to find ties."""
        accuracy, driver = judge(self), make_driver(self.interface.driver)
        has_own_ties = self._selected or driver.checked_outputs
        if accuracy.broken or not accuracy.problems or has_own_ties:
            return accuracy
        # The failure stands if the choices cannot be seen, or are such that the reference stops.
        with suppress(GraphError, RunError, UnsupportedError):
            if witness and self.prepared and (ties := self.prepared.ties(witness)):
                return judge(replace(self, ties=ties))
        return accuracy

    def _measure(self, folder: Path) -> Accuracy:
        accuracy = self._compare(self.info.dataset.sets[0], folder)
        self._score(accuracy, folder)
        return accuracy

    def _judge_sets(self, recording: Recording) -> Accuracy:
        main, *ends = self.info.dataset.sets
        accuracy = self._compare(main, recording.folder / main)
        scored = self._score(accuracy, recording.folder / main)
        if not accuracy.outputs:  # An output is missing or misshapen.
            return accuracy
        for end in ends:
            found = self._compare(end, recording.folder / end)
            at = f"At the {'opt' if end == EVALUATION else end} shape: "
            if not self.by_batch:
                self._judge(end, recording.folder / end, found).add_changes(found, scored)
            accuracy.problems += [at + problem for problem in found.problems]
            accuracy.overruled += [at + problem for problem in found.overruled]
            accuracy.other_shapes[end] = found.outputs
            accuracy.fails_at_an_end |= bool(found.problems)
        if not accuracy.problems and (whole := self._with_held_out):
            found = whole._measure(recording.folder / WITH_HELD_OUT)
            accuracy.problems += [
                f"With the calibration samples: {each}" for each in found.problems
            ]
        accuracy.problems += recording.inconsistencies
        accuracy.inconsistent = bool(recording.inconsistencies)
        return accuracy

    @property
    def by_batch(self) -> bool:
        """Whether outputs are compared a batch at a time, because one cannot be split."""
        return self.batch > 1 and not self.interface.separable and bool(self.prepared)

    @property
    def _with_held_out(self) -> "Validator | None":
        is_needed = self.calibrated and self.checks_held_out and self.info.dataset.held_out
        return replace(self, calibrated=False) if is_needed else None

    def _poisoning(self, run: RunEngine) -> Infer:
        poisons = cycle(POISONS)
        return lambda feed: run(self.interface.typed(feed), next(poisons))

    def _only_outputs(self, infer: Infer) -> Infer:
        between = self.interface.inner_tensors
        return lambda feed: {name: a for name, a in infer(feed).items() if name not in between}

    def _batches(self, name: str) -> Batches:
        return Batches(self.inputs(name), self.interface, self.batch)

    def _outputs(self, name: str, infer: Infer) -> Iterator[Sample]:
        if self.by_batch:
            return (batch.holding(infer(batch.arrays)) for batch in self._batches(name))
        ports, pads = self.interface, self.pads or bool(self.interface.only_batch)
        return infer_each(infer, self.inputs(name), ports.inputs, ports.outputs, self.batch, pads)

    def _write(self, name: str, infer: Infer, folder: Path) -> None:
        SampleSet(folder).write(self._outputs(name, self._only_outputs(infer)))
        if self._selected:
            kept = [*self.interface.handoffs, *self._selected]
            runs = ((batch, infer(batch.arrays)) for batch in self._batches(name))
            traces = (batch.holding({n: found[n] for n in kept}) for batch, found in runs)
            SampleSet(folder / "traces").write(traces)

    @property
    def _selected(self) -> list[str]:
        return [name for name, port in self.interface.outputs.items() if port.selected]

    def _compare(self, name: str, folder: Path) -> Accuracy:
        actual, is_main = SampleSet(folder), name == self.info.dataset.sets[0]
        plain = [output for output in self.info.outputs if output not in self._selected]
        info = self.info.model_copy(update={"outputs": plain})
        expected, limits = self.inputs(name, self.reference), self.tolerance.default
        tied = self.ties and self.ties.replay(self._batches(name), self.by_batch, limits, folder)
        replayed = tied.outputs if tied and not tied.problems else None
        if not plain:
            accuracy = Accuracy(samples=len(expected))
        elif self.by_batch and self.prepared:
            whole = SampleSet(folder / "reference").write(
                self._outputs(name, self.prepared.whole(self.interface))
            )
            accuracy = compare(actual, whole, info, self.tolerance, False, replayed=replayed)
        else:
            judging = self.tolerance, is_main, self.task
            accuracy = compare(actual, expected, info, *judging, replayed=replayed)
        if tied:
            accuracy.problems += tied.problems
            accuracy.choices = None if tied.problems else tied.counts
        if self._selected and self.prepared and (accuracy.outputs or not plain):
            parts = self.prepared.parts(self.interface)
            replay = Replay(self.interface, parts, self.info, self.tolerance)
            feeds = (batch.arrays for batch in self._batches(name))
            accuracy.absorb(replay.judge(feeds, SampleSet(folder / "traces"), folder / "replay"))
        return accuracy

    def _judge(self, name: str, folder: Path, accuracy: Accuracy) -> Judge:
        plain = [output for output in self.info.outputs if output not in self._selected]
        info, expected = (
            self.info.model_copy(update={"outputs": plain}),
            self.inputs(name, self.reference),
        )
        replayed = SampleSet(folder / REPLAYED) if accuracy.choices else None
        sets = self.inputs(name), SampleSet(folder), expected, replayed
        return Judge(info, self.tolerance, self.task, *sets, self._noisy_reference)

    @property
    def _noisy_reference(self) -> NoisyReference | None:
        """A loop's decisions depend on the tokens before them, which noise would change too."""
        interface, preprocessing = self.interface, self.info.dataset.scoring
        if not (self.prepared and preprocessing) or make_driver(interface.driver).checked_outputs:
            return None
        return NoisyReference(partial(self.prepared.whole, interface), interface, preprocessing)

    def _score(self, accuracy: Accuracy, folder: Path) -> MainSet:
        """Add the answers and scores of the main set."""
        data = self.info.dataset
        if self.by_batch:
            return MainSet(accuracy, set())
        if self.task and accuracy.outputs:
            accuracy.samples = data.evaluation_samples - self.calibrated * data.held_out
        return self._judge(data.sets[0], folder, accuracy).add_scores(accuracy, self.metric)
