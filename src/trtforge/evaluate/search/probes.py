"""What a search for layers to keep takes from the samples on which a cell failed."""

from collections.abc import Iterator

from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.ranges import peaks
from trtforge.compiler.precision.subgraphs import largest_everywhere
from trtforge.core.batching import chunks, join
from trtforge.core.samples import SampleSet, batches
from trtforge.core.tensors import Arrays
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.validator import Validator

RANKING_SAMPLES = 8


def evaluation_peaks(lowering: Lowering, validator: Validator) -> dict[str, float]:
    """The largest magnitude in each float tensor, over every sample at every shape."""
    inputs, only = validator.interface.inputs, validator.interface.only_batch

    def feeds() -> Iterator[Arrays]:
        for name in validator.info.dataset.sets:
            for chunk in batches(SampleSet(validator.dataset / name), only or 4):
                yield join(inputs, [sample.arrays for sample in chunk], only or 0)

    model, libraries = lowering.unmasked[0], lowering.settings.onnxruntime_ops
    return largest_everywhere(peaks, model, feeds, libraries, lowering.on_host)


def worst_feeds(
    validator: Validator, accuracy: Accuracy, batch: int = RANKING_SAMPLES
) -> list[Arrays]:
    """Batches of a few samples, of which the first are those that came out worst."""
    batch = validator.interface.only_batch or batch
    return [
        join(validator.interface.inputs, rows, batch)
        for rows in chunks(validator.worst_samples(accuracy, RANKING_SAMPLES), batch)
    ]
