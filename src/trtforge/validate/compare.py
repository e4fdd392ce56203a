"""Compare a stream of outputs with the reference's."""

import math
from collections.abc import Iterable
from itertools import islice

from trtforge.config.limits import Limits, Tolerance
from trtforge.errors import explained
from trtforge.samples import Sample
from trtforge.tensors import Arrays, is_float
from trtforge.usercode import load_function
from trtforge.validate.classes import ClassCheck
from trtforge.validate.discrete import DiscreteCheck
from trtforge.validate.findings import Accuracy
from trtforge.validate.floats import FloatCheck
from trtforge.validate.records import ReferenceInfo
from trtforge.validate.wording import beside

TYPICAL_SAMPLES, TYPICAL_VALUES = 256, 2**22


def compare(
    actual: Iterable[Sample],
    reference: Iterable[Sample],
    info: ReferenceInfo,
    tolerance: Tolerance,
    task_metrics: bool = True,
) -> Accuracy:
    """Every check that needs the reference, which must be readable twice."""
    scores = info.scores if task_metrics else None
    typical = _typical(reference) if info.origins or scores else []
    checks = {
        name: DiscreteCheck(name, tolerance.of(name), info.origins[name], typical)
        if name in info.origins
        else FloatCheck(
            name,
            _float_limits(name, info, tolerance),
            info.rounding.get(name, 0),
            name == info.scores,
        )
        for name in info.outputs
    }
    classes = (
        ClassCheck(tolerance.of(scores), [each[scores] for each in typical]) if scores else None
    )
    accuracy = Accuracy()
    for ours, theirs in zip(actual, reference, strict=True):
        if mismatch := _mismatch(ours, theirs, info):
            accuracy.problems.append(mismatch)
            return accuracy
        for name, check in checks.items():
            check.add(ours.arrays[name], theirs)
        if classes and scores:
            classes.add(ours.arrays[scores], theirs.arrays[scores], theirs)
        accuracy.samples += 1
    for name, check in checks.items():
        accuracy.outputs[name], problems = check.finish()
        accuracy.problems += problems
    errors = [accuracy.outputs[n].relative_error for n in info.outputs if n not in info.origins]
    accuracy.relative_error = (
        max(filter(None, errors), default=0.0) if errors and None not in errors else None
    )
    if classes:
        classes.finish(accuracy)
    return accuracy


def _typical(reference: Iterable[Sample]) -> list[Arrays]:
    found, values = list[Arrays](), 0
    for sample in islice(reference, TYPICAL_SAMPLES):
        found.append(sample.arrays)
        if (
            values := values + sum(array.size for array in sample.arrays.values())
        ) > TYPICAL_VALUES:
            break
    return found


def apply_metric(
    metric: str,
    actual: Iterable[Sample],
    reference: Iterable[Sample],
    limits: Limits,
    accuracy: Accuracy,
) -> None:
    """Score both with the user's function, for which higher is better."""
    function = load_function(metric)

    def score(samples: Iterable[Sample]) -> float:
        return float(
            function({"name": s.name, "label": s.label, "outputs": s.arrays} for s in samples)
        )

    with explained(f"{metric} failed.", "It takes an iterator of samples, and returns a number."):
        expected = score(reference)
        if not math.isfinite(expected):
            raise ValueError(f"it gave {expected} for the reference")
        accuracy.reference_metric = expected
        if accuracy.broken:  # Such outputs have already failed.
            return
        accuracy.metric = score(actual)
    if not expected - accuracy.metric <= limits.max_metric_drop:
        drop, limit = beside(expected - accuracy.metric, limits.max_metric_drop)
        accuracy.problems.append(
            f"{metric} drops by {drop}, from {expected:.4g}, and may drop by {limit}."
        )


def _float_limits(name: str, info: ReferenceInfo, tolerance: Tolerance) -> Limits:
    limits = tolerance.of(name).model_copy()
    if info.dataset.task == "embedding" and limits.min_cosine is None:
        # The cosine that an error of twice the limit gives.
        limits.min_cosine = 1 - 2 * max(limits.relative_error, info.rounding.get(name, 0)) ** 2
    return limits


def _mismatch(ours: Sample, theirs: Sample, info: ReferenceInfo) -> str | None:
    for name in info.outputs:
        if name not in ours.arrays:
            return f'Output "{name}" is missing.'
        got, want = ours.arrays[name], theirs.arrays[name]
        if got.shape != want.shape or is_float(got.dtype) != is_float(want.dtype):
            return (
                f'Output "{name}" is {got.dtype} {list(got.shape)} for {theirs}, and '
                f"{want.dtype} {list(want.shape)} in the reference."
            )
    return None
