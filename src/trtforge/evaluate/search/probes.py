"""What a search for layers to keep takes from the samples on which a cell failed."""

import math
from collections.abc import Iterator, Mapping

from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.ranges import peaks
from trtforge.compiler.precision.subgraphs import largest_everywhere
from trtforge.core.batching import chunks, join
from trtforge.core.config.limits import ERRORS, Tolerance
from trtforge.core.samples import SampleSet, batches
from trtforge.core.tensors import Arrays
from trtforge.evaluate.validate.findings import Accuracy, OutputAccuracy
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
    """Batches of a few samples, at the shape that came out worst. The worst samples are first."""
    excesses = _excesses(accuracy, validator.tolerance)
    end = max(excesses, key=excesses.__getitem__) if accuracy.fails_at_an_end else ""
    batch = validator.interface.only_batch or batch
    return [
        join(validator.interface.inputs, rows, batch)
        for rows in chunks(validator.worst_samples(accuracy, RANKING_SAMPLES, end), batch)
    ]


def excess_of(accuracy: Accuracy, tolerance: Tolerance) -> float:
    """The largest ratio of an error to its limit, at any shape."""
    return max(_excesses(accuracy, tolerance).values())


def _excesses(accuracy: Accuracy, tolerance: Tolerance) -> dict[str, float]:
    def largest(outputs: Mapping[str, OutputAccuracy]) -> float:
        ratios = (
            (getattr(output, key) or 0) / max(getattr(tolerance.of(name), key), math.ulp(1))
            for name, output in outputs.items()
            for key in ERRORS
        )
        return max(ratios, default=0)

    return {
        end: largest(own) for end, own in {"": accuracy.outputs, **accuracy.other_shapes}.items()
    }
