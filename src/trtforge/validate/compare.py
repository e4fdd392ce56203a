"""Compare a stream of outputs with the reference's."""

import math
from collections.abc import Iterable

from trtforge.config.limits import ERRORS, Limits, Tolerance
from trtforge.errors import TrtforgeError, explained, nearest
from trtforge.samples import Sample
from trtforge.tensors import is_float
from trtforge.usercode import load_function
from trtforge.validate.classes import ClassCheck
from trtforge.validate.discrete import DiscreteCheck
from trtforge.validate.findings import Accuracy
from trtforge.validate.floats import FloatCheck
from trtforge.validate.records import ReferenceInfo


def compare(
    actual: Iterable[Sample],
    reference: Iterable[Sample],
    info: ReferenceInfo,
    tolerance: Tolerance,
    task_metrics: bool = True,
) -> Accuracy:
    for name in tolerance.outputs:
        if name not in info.outputs:
            raise TrtforgeError(
                f'outputs: the model has no output "{name}".', nearest(name, info.outputs)
            )
    checks = {
        name: DiscreteCheck(name, tolerance.of(name), info.origins[name])
        if name in info.origins
        else FloatCheck(name, _float_limits(name, info, tolerance))
        for name in info.outputs
    }
    scores = info.scores if task_metrics else None
    classes = ClassCheck(tolerance.of(scores or ""))
    accuracy = Accuracy()
    for ours, theirs in zip(actual, reference, strict=True):
        if mismatch := _mismatch(ours, theirs, info):
            accuracy.problems.append(mismatch)
            return accuracy
        for name, check in checks.items():
            check.add(ours.arrays[name], theirs.arrays)
        if scores:
            classes.add(ours.arrays[scores], theirs.arrays[scores], theirs)
        accuracy.samples += 1
    for name, check in checks.items():
        accuracy.outputs[name], problems = check.finish()
        accuracy.problems += problems
    errors = [accuracy.outputs[n].relative_error for n in info.outputs if n not in info.origins]
    accuracy.relative_error = (
        max(filter(None, errors), default=0.0) if errors and None not in errors else None
    )
    if scores:
        classes.finish(accuracy)
    return accuracy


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
        accuracy.problems.append(
            f"{metric} drops from {expected:.4g} to {accuracy.metric:.4g}, and may drop by "
            f"{limits.max_metric_drop:g}."
        )


def _float_limits(name: str, info: ReferenceInfo, tolerance: Tolerance) -> Limits:
    limits = tolerance.of(name).model_copy()
    for key in ERRORS:
        setattr(limits, key, max(getattr(limits, key), info.rounding.get(name, 0)))
    if info.dataset.task == "embedding" and limits.min_cosine is None:
        # The cosine that an error of twice the limit gives.
        limits.min_cosine = 1 - 2 * limits.relative_error**2
    return limits


def _mismatch(ours: Sample, theirs: Sample, info: ReferenceInfo) -> str | None:
    for name in info.outputs:
        if name not in ours.arrays:
            return f'Output "{name}" is missing.'
        got, want = ours.arrays[name], theirs.arrays[name]
        if got.shape != want.shape or is_float(got.dtype) != is_float(want.dtype):
            return (
                f'Output "{name}" is {got.dtype} {list(got.shape)} for {theirs.name}, and '
                f"{want.dtype} {list(want.shape)} in the reference."
            )
    return None
