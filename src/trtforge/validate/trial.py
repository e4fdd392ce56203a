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
from trtforge.validate.reference import ReferenceInfo

# NaN in every float type, then huge values. An integer left unwritten differs between runs.
POISONS = (0xFF, 0x7F, 0x7E)
# A race in a kernel may spoil one run in dozens. Emulation has no races, and is run once more.
ENGINE_REPEATS = 100


@dataclass
class Trial:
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
        self._main = self.info.dataset.sets[0]

    def first_feed(self) -> Arrays:
        samples = SampleSet(self.dataset / self._main).first(self.batch)
        return self.interface.typed(join(self.interface.inputs, samples, self.batch))

    def measure(self, infer: Infer) -> Accuracy:
        """The comparison with the reference alone, on the main set."""
        return self._on(self._main, infer)

    def judge(self, infer: Infer, repeats: int = 1) -> Accuracy:
        """The figures are those of the evaluation set. The problems come from every set."""
        accuracy = self.measure(infer)
        if not accuracy.outputs:  # An output is missing or misshapen.
            return accuracy
        for end in self.info.dataset.sets[1:]:
            for problem in self._on(end, infer).problems:
                accuracy.problems.append(f"At the {end} shape: {problem}")
                accuracy.fails_at_an_end = True
        samples = SampleSet(self.dataset / self._main).first(self.batch + 1)
        found = check_consistency(
            infer, samples, self.interface, self.batch, self.tolerance, repeats
        )
        accuracy.problems += found
        accuracy.inconsistent = bool(found)
        return accuracy

    def judge_engine(self, run: Callable[[Arrays, int], Arrays]) -> Accuracy:
        """`run` takes a feed, and a byte to fill its outputs with first."""
        poisons = cycle(POISONS)
        return self.judge(
            lambda feed: run(self.interface.typed(feed), next(poisons)), ENGINE_REPEATS
        )

    def _on(self, name: str, infer: Infer) -> Accuracy:
        samples, expected = SampleSet(self.dataset / name), SampleSet(self.reference / name)
        inputs, outputs = self.interface.inputs, self.interface.outputs
        if self.batch > 1 and not self.interface.separable and self.batch_reference:
            ours, theirs = (self._batches(run, samples) for run in (infer, self.batch_reference()))
            return compare(ours, theirs, self.info, self.tolerance, task_metrics=False)
        with tempfile.TemporaryDirectory() as scratch:
            actual = SampleSet(Path(scratch))
            actual.write(infer_each(infer, samples, inputs, outputs, self.batch))
            accuracy = compare(actual, expected, self.info, self.tolerance, name == self._main)
            if self.metric and name == self._main:
                apply_metric(self.metric, actual, expected, self.tolerance.default, accuracy)
        return accuracy

    def _batches(self, infer: Infer, samples: SampleSet) -> Iterator[Sample]:
        for chunk in chunks(samples, self.batch):
            feed = join(self.interface.inputs, [sample.arrays for sample in chunk], self.batch)
            yield Sample(infer(feed), f"the batch from {chunk[0].name}")
