"""A graph's recorded calls as the sample sets that the stages of any model read."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from trtforge.core.batching import Input
from trtforge.core.records.dataset import (
    CALIBRATION,
    EVALUATION,
    ITEMS,
    OWN_SIZES,
    CalibrationInfo,
    DatasetInfo,
)
from trtforge.core.samples import Sample, SampleSet
from trtforge.ingest.calls.export import ExportedGraph
from trtforge.ingest.calls.record import Kept

CALLS_AT_OPT = 4


def write_samples(exported: ExportedGraph, calibration_items: int, out: Path) -> None:
    """Each call is one sample, with no batch axis. Those of the first items calibrate."""

    def shapes(call: Kept) -> tuple[tuple[int, ...], ...]:
        pairs = zip(exported.graph.arguments, call.sizes, strict=True)
        return tuple(s if isinstance(s, tuple) else () for a, s in pairs if a.value is None)

    def samples(calls: Iterable[Kept]) -> Iterator[Sample]:
        for call in calls:
            arrays = {name: tensor.numpy() for name, tensor in exported.feed(call).items()}
            yield Sample(arrays, f"call {call.order}", number=call.order)

    calls = exported.calls
    held_out = [call for call in calls if call.item < calibration_items]
    held_out = held_out if len(calls) - len(held_out) > 1 else []
    unseen = [call for call in calls if call not in held_out]
    usual = Counter(map(shapes, unseen)).most_common(1)[0][0]
    given = [each for each in exported.graph.arguments if each.value is None]
    first = next(samples(calls)).arrays
    inputs = {
        each.name: Input(
            dtype=first[each.name].dtype.name,
            batch_axis=None,
            min_shape=each.min_shape,
            shape=shape,
            max_shape=each.max_shape,
        )
        for each, shape in zip(given, usual, strict=True)
    }
    varies = any(each.min_shape != each.max_shape for each in given)
    sets = [OWN_SIZES, EVALUATION] if varies else [EVALUATION]
    main = SampleSet(out / sets[0]).write(samples([*unseen, *held_out]))
    if varies:
        at_opt = [call for call in unseen if shapes(call) == usual]
        SampleSet(out / EVALUATION).write(samples(at_opt[:CALLS_AT_OPT]))
    calibration = sorted(held_out or calls, key=lambda call: shapes(call) != usual)
    SampleSet(out / CALIBRATION).write(samples(calibration))
    CalibrationInfo(inputs=inputs, borrowed=not held_out).save(out / CALIBRATION)
    (out / ITEMS).mkdir()
    DatasetInfo(
        data="recorded calls",
        inputs=inputs,
        sets=sets,
        evaluation_samples=len(calls),
        calibration_samples=len(held_out),
        held_out=len(held_out),
        unseen_windows=len(unseen),
        labelled=False,
        task=None,
        classes=[],
        notes=[],
        samples_sha256=main.checksum(),
    ).save(out)
