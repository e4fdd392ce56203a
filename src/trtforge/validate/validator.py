"""Put one way of running a model, an engine or an emulation, through every check."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from trtforge.batching import Interface, chunks, join
from trtforge.config.limits import Tolerance
from trtforge.samples import Infer, Sample, SampleSet, infer_each
from trtforge.tensors import Arrays
from trtforge.validate.compare import apply_metric, compare
from trtforge.validate.consistency import check_consistency
from trtforge.validate.findings import Accuracy
from trtforge.validate.prepared import PreparedReference
from trtforge.validate.records import ReferenceInfo
from trtforge.validate.replay import Replay

# NaN in every float type, then huge values. An integer left unwritten differs between runs.
POISONS = (0xFF, 0x7F, 0x7E)
# A race in a kernel may spoil one run in dozens. Emulation has no races, and is run once more.
ENGINE_REPEATS = 100
RunEngine = Callable[[Arrays, int], Arrays]
"""Takes a feed, and a byte to fill the outputs with first."""


@dataclass
class Recording:
    """A model's outputs for every sample, on disk so that the GPU is free while they are judged."""

    folder: Path
    inconsistencies: list[str]


@dataclass
class Validator:
    dataset: Path
    reference: Path
    interface: Interface
    batch: int
    tolerance: Tolerance
    metric: str | None = None
    prepared: PreparedReference | None = None

    def __post_init__(self) -> None:
        self.info = ReferenceInfo.load(self.reference)
        self.samples = SampleSet(self.dataset / self.info.dataset.sets[0])

    def first_feed(self) -> Arrays:
        """A batch of real samples."""
        samples = self.samples.first(self.batch)
        return self.interface.typed(join(self.interface.inputs, samples, self.batch))

    def measure(self, infer: Infer) -> Accuracy:
        """The comparison with the reference alone, on the main set."""
        main = self.info.dataset.sets[0]
        with tempfile.TemporaryDirectory() as scratch:
            self._write(main, infer, Path(scratch))
            return self._compare(main, Path(scratch))

    def judge(self, infer: Infer, repeats: int = 1) -> Accuracy:
        """Every check, in one go."""
        with tempfile.TemporaryDirectory() as scratch:
            return self.judge_recording(self.record(infer, Path(scratch), repeats))

    def judge_engine(self, run: RunEngine) -> Accuracy:
        """Every check of an engine, in one go."""
        return self.judge(self._poisoning(run), ENGINE_REPEATS)

    def record_engine(self, run: RunEngine, folder: Path) -> Recording:
        """The part of an engine's validation that needs the GPU."""
        return self.record(self._poisoning(run), folder, ENGINE_REPEATS)

    def record(self, infer: Infer, folder: Path, repeats: int = 1) -> Recording:
        """Run every sample, and the checks that need no reference."""
        for name in self.info.dataset.sets:
            self._write(name, infer, folder / name)
        first = self.samples.first(self.batch + 1)
        infer = self._only_outputs(infer)
        found = check_consistency(infer, first, self.interface, self.batch, self.tolerance, repeats)
        return Recording(folder, found)

    def judge_recording(self, recording: Recording) -> Accuracy:
        """The figures are those of the evaluation set. The problems come from every set."""
        main, *ends = self.info.dataset.sets
        accuracy = self._compare(main, recording.folder / main)
        if not accuracy.outputs:  # An output is missing or misshapen.
            return accuracy
        for end in ends:
            for problem in self._compare(end, recording.folder / end).problems:
                accuracy.problems.append(f"At the {end} shape: {problem}")
                accuracy.fails_at_an_end = True
        accuracy.problems += recording.inconsistencies
        accuracy.inconsistent = bool(recording.inconsistencies)
        return accuracy

    @property
    def by_batch(self) -> bool:
        """Whether outputs are compared a batch at a time, because one cannot be split."""
        return self.batch > 1 and not self.interface.separable and bool(self.prepared)

    def _poisoning(self, run: RunEngine) -> Infer:
        poisons = cycle(POISONS)
        return lambda feed: run(self.interface.typed(feed), next(poisons))

    def _only_outputs(self, infer: Infer) -> Infer:
        between = {n for p in self.interface.parts for n in p.outputs} - {*self.interface.outputs}
        return lambda feed: {name: a for name, a in infer(feed).items() if name not in between}

    def _batches(self, name: str) -> Iterator[Sample]:
        for chunk in chunks(SampleSet(self.dataset / name), self.batch):
            feed = join(self.interface.inputs, [sample.arrays for sample in chunk], self.batch)
            title = f"the batch from {chunk[0]}" if self.batch > 1 else str(chunk[0])
            yield Sample(feed, title, number=chunk[0].number)

    def _outputs(self, name: str, infer: Infer) -> Iterator[Sample]:
        if self.by_batch:
            return (batch.holding(infer(batch.arrays)) for batch in self._batches(name))
        samples, ports = SampleSet(self.dataset / name), self.interface
        return infer_each(infer, samples, ports.inputs, ports.outputs, self.batch)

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
        expected = SampleSet(self.reference / name)
        if not plain:
            accuracy = Accuracy(samples=len(expected))
        elif self.by_batch and self.prepared:
            batches = SampleSet(folder / "reference").write(
                self._outputs(name, self.prepared.whole())
            )
            accuracy = compare(actual, batches, info, self.tolerance, task_metrics=False)
        else:
            accuracy = compare(actual, expected, info, self.tolerance, is_main)
        if self._selected and self.prepared and (accuracy.outputs or not plain):
            parts = self.prepared.parts(self.interface)
            replay = Replay(self.interface, parts, self.info, self.tolerance)
            feeds = (batch.arrays for batch in self._batches(name))
            accuracy.absorb(replay.judge(feeds, SampleSet(folder / "traces"), folder / "replay"))
        if self.metric and is_main and not self.by_batch:
            apply_metric(self.metric, actual, expected, self.tolerance.default, accuracy)
        return accuracy
