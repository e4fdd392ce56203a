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
from trtforge.validate.records import ReferenceInfo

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
    batch_reference: Callable[[], Infer] | None = None
    """Opens the fp32 graph, for outputs that belong to a whole batch."""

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
            return self._compare(main, SampleSet(Path(scratch)).write(self._outputs(main, infer)))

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
            SampleSet(folder / name).write(self._outputs(name, infer))
        first = self.samples.first(self.batch + 1)
        found = check_consistency(infer, first, self.interface, self.batch, self.tolerance, repeats)
        return Recording(folder, found)

    def judge_recording(self, recording: Recording) -> Accuracy:
        """The figures are those of the evaluation set. The problems come from every set."""
        main, *ends = self.info.dataset.sets
        accuracy = self._compare(main, SampleSet(recording.folder / main))
        if not accuracy.outputs:  # An output is missing or misshapen.
            return accuracy
        for end in ends:
            for problem in self._compare(end, SampleSet(recording.folder / end)).problems:
                accuracy.problems.append(f"At the {end} shape: {problem}")
                accuracy.fails_at_an_end = True
        accuracy.problems += recording.inconsistencies
        accuracy.inconsistent = bool(recording.inconsistencies)
        return accuracy

    @property
    def by_batch(self) -> bool:
        """Whether outputs are compared a batch at a time, because one cannot be split."""
        return self.batch > 1 and not self.interface.separable and bool(self.batch_reference)

    def _poisoning(self, run: RunEngine) -> Infer:
        poisons = cycle(POISONS)
        return lambda feed: run(self.interface.typed(feed), next(poisons))

    def _outputs(self, name: str, infer: Infer) -> Iterator[Sample]:
        samples, inputs = SampleSet(self.dataset / name), self.interface.inputs
        if not self.by_batch:
            yield from infer_each(infer, samples, inputs, self.interface.outputs, self.batch)
            return
        for chunk in chunks(samples, self.batch):
            feed = join(inputs, [sample.arrays for sample in chunk], self.batch)
            yield Sample(infer(feed), f"the batch from {chunk[0]}", number=chunk[0].number)

    def _compare(self, name: str, actual: SampleSet) -> Accuracy:
        if self.by_batch and self.batch_reference:
            batches = SampleSet(actual.folder / "reference")
            batches.write(self._outputs(name, self.batch_reference()))
            return compare(actual, batches, self.info, self.tolerance, task_metrics=False)
        expected, is_main = SampleSet(self.reference / name), name == self.info.dataset.sets[0]
        accuracy = compare(actual, expected, self.info, self.tolerance, is_main)
        if self.metric and is_main:
            apply_metric(self.metric, actual, expected, self.tolerance.default, accuracy)
        return accuracy
