"""Compare a stream of outputs with the reference's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from trtforge.core.config.limits import Limits, Tolerance
from trtforge.core.records.origin import Origin
from trtforge.core.samples import Sample
from trtforge.core.tensors import Arrays, is_float
from trtforge.evaluate.validate.classes import ClassCheck
from trtforge.evaluate.validate.discrete import DiscreteCheck
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.floats import FloatCheck
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.rule import widened
from trtforge.tasks import task_class
from trtforge.tasks.item import NO_ANSWER
from trtforge.tasks.task import Task, Used

TYPICAL_SAMPLES, TYPICAL_VALUES = 256, 2**22


def compare(
    actual: Iterable[Sample],
    reference: Iterable[Sample],
    info: ReferenceInfo,
    tolerance: Tolerance,
    task_metrics: bool = True,
    task: Task | None = None,
    subjects: Mapping[str, str] = {},
    replayed: Iterable[Sample] | None = None,
) -> Accuracy:
    """Every check that needs the reference, which must be readable twice.

    Of the outputs that a `task` reads, only the part that its answers come with is compared.
    `subjects` has what the problems call a tensor that is not an output of the model.
    `replayed` is what the reference makes of the engine's choices. It then stands in for the
    reference in all but accuracy, and an integer output has no tie left to excuse it.
    """

    def subject(name: str) -> str:
        return subjects.get(name, f'Output "{name}"')

    scores = info.scores if task_metrics else None
    typical = typical_outputs(reference) if info.origins or scores else []
    read = _read_by(task, info)
    origins = (
        info.origins if replayed is None else dict.fromkeys(info.origins, Origin(kind="exact"))
    )
    discrete = {
        name: DiscreteCheck(name, tolerance.of(name), origins[name], typical)
        for name in info.outputs
        if name in info.origins and name not in read
    }
    whole = [name for name in info.outputs if name not in discrete and name not in read]
    floats, unread = dict[str, FloatCheck](), set[str]()
    classes = (
        ClassCheck(tolerance.of(scores), [each[scores] for each in typical]) if scores else None
    )
    accuracy = Accuracy()
    for ours, (own, theirs) in zip(actual, _paired(reference, replayed), strict=True):
        if mismatch := _mismatch(ours, theirs, info.outputs, subject):
            accuracy.problems.append(mismatch)
            return accuracy
        pairs = {name: (ours.arrays[name], theirs.arrays[name]) for name in whole}
        used, extras = _used(task, read, ours, theirs)
        unread.update(extras)
        for name, (got, want) in (pairs | used | extras).items():
            if name not in floats:
                limits, rounding = _float_limits(name, info, tolerance), info.rounding.get(name, 0)
                is_scores, by_row = name == info.scores, name in extras
                floats[name] = FloatCheck(name, limits, rounding, is_scores, by_row)
            floats[name].add(got, theirs.holding({name: want}))
        for name, check in discrete.items():
            check.add(ours.arrays[name], theirs)
        if classes and scores:
            classes.add(ours.arrays[scores], own.arrays[scores], own, theirs.arrays[scores])
        accuracy.samples += 1
    checks = floats | discrete
    for name in dict.fromkeys(name for name in (*info.outputs, *floats) if name in checks):
        accuracy.outputs[name], problems = checks[name].finish(subject(name))
        if problems and name in floats and name not in unread:
            floats[name].limits = widened(floats[name].limits)
            if not floats[name].finish()[1]:
                accuracy.small_excesses |= dict.fromkeys(problems, name)
        accuracy.problems += problems
    errors = [accuracy.outputs[name].relative_error for name in floats]
    accuracy.relative_error = (
        max(filter(None, errors), default=0.0) if errors and None not in errors else None
    )
    if classes:
        classes.finish(accuracy)
    return accuracy


def _read_by(task: Task | None, info: ReferenceInfo) -> list[str]:
    """Outputs that are all integers have no error to measure in part, and are judged whole."""
    names = list(task.preprocessing.outputs.values()) if task else []
    is_plain = {*names} <= {*info.outputs} and not {*names} <= {*info.origins}
    return names if is_plain else []


def _used(task: Task | None, read: list[str], ours: Sample, theirs: Sample) -> tuple[Used, Used]:
    """What the answers depend on, and what comes with them unread.

    A value that is not finite counts wherever it lies, so its output is then compared whole.
    """
    if not (task and read):
        return {}, {}
    pairs = {n: (ours.arrays[n], theirs.arrays[n]) for n in read if is_float(ours.arrays[n].dtype)}
    is_broken = any((np.isfinite(got) != np.isfinite(want)).any() for got, want in pairs.values())
    if is_broken or theirs.about == NO_ANSWER:
        return pairs, {}
    window = ours.arrays, theirs.arrays, theirs.about
    return task.used(*window), task.unread(*window)


def _paired(
    reference: Iterable[Sample], replayed: Iterable[Sample] | None
) -> Iterator[tuple[Sample, Sample]]:
    if replayed is None:
        return ((each, each) for each in reference)
    return ((own, own.holding(new.arrays)) for own, new in zip(reference, replayed, strict=True))


def typical_outputs(reference: Iterable[Sample]) -> list[Arrays]:
    """The arrays of the first samples, as many as show how far apart scores lie."""
    found, values = list[Arrays](), 0
    for sample in islice(reference, TYPICAL_SAMPLES):
        found.append(sample.arrays)
        if (
            values := values + sum(array.size for array in sample.arrays.values())
        ) > TYPICAL_VALUES:
            break
    return found


def _float_limits(name: str, info: ReferenceInfo, tolerance: Tolerance) -> Limits:
    limits = tolerance.of(name).model_copy()
    if task_class(info.dataset.task).is_vector and limits.min_cosine is None:
        # The cosine that an error of twice the limit gives.
        limits.min_cosine = 1 - 2 * max(limits.relative_error, info.rounding.get(name, 0)) ** 2
    return limits


def _mismatch(
    ours: Sample, theirs: Sample, names: list[str], subject: Callable[[str], str]
) -> str | None:
    for name in names:
        if name not in ours.arrays:
            return f"{subject(name)} is missing."
        got, want = ours.arrays[name], theirs.arrays[name]
        if got.shape != want.shape or is_float(got.dtype) != is_float(want.dtype):
            return (
                f"{subject(name)} is {got.dtype} {list(got.shape)} for {theirs}, and "
                f"{want.dtype} {list(want.shape)} in the reference."
            )
    return None
