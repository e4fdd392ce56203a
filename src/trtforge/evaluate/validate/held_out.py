"""Validation on the calibration samples, so that a search never sees those that judge it."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.core.batching import Interface
from trtforge.core.config.limits import ERRORS, Limits, ScoreLimits, Tolerance
from trtforge.core.records.dataset import PREPROCESSING, CalibrationInfo, DatasetInfo
from trtforge.core.records.graph import Goal
from trtforge.core.samples import SampleSet
from trtforge.evaluate.validate.prepared import PreparedReference
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.reference import Reference, checked
from trtforge.evaluate.validate.validator import Validator

# A search stops at the first pass, which unseen samples would fail half of the time.
MARGIN = 0.9
NO_LIMIT = 1e9


@dataclass
class HeldOut:
    """Scales fit the samples that they came from best, so other samples judge them."""

    all: Validator
    for_scales: SampleSet
    """One half of the calibration samples."""
    unseen: Validator
    """On the other half."""


def hold_out(
    graph: Path, interface: Interface, calibration: Path, goal: Goal, batch: int, scratch: Path
) -> HeldOut:
    """`graph` is the prepared one. Samples and their reference outputs are kept in `scratch`."""
    about, samples = CalibrationInfo.load(calibration), SampleSet(calibration)
    libraries, (for_scales, unseen), first = (
        goal.onnxruntime_ops,
        _halves(samples),
        next(iter(samples)),
    )
    reference = Reference(
        files.load(graph), interface.inputs, interface, samples.first(8), libraries
    )
    data = DatasetInfo(
        data="calibration",
        inputs=about.inputs,
        sets=[calibration.name],
        evaluation_samples=0,
        calibration_samples=len(samples),
        labelled=bool(about.scoring) and first.label is not None,
        scoring=about.scoring,
        task=about.task,
        classes=about.classes,
        notes=[],
    )
    info = ReferenceInfo(
        dataset=data,
        outputs=list(interface.outputs),
        origins=reference.origins,
        rounding=reference.rounding,
    )
    tolerance = _for_search(goal.tolerance)
    prepared = PreparedReference(graph, libraries)

    def validator(inputs: Path, outputs: Path) -> Validator:
        info.save(outputs)
        judging = interface, batch, tolerance, goal.metric, prepared
        return Validator(inputs, outputs, *judging, preprocessing=calibration / PREPROCESSING)

    expected = SampleSet(scratch / "all" / calibration.name)
    expected.write(checked(reference.run(samples), info))
    for name, whole in (("inputs", samples), ("outputs", expected)):
        SampleSet(scratch / name / calibration.name).write(islice(whole, unseen, None))
    about.save(scratch / "scales")
    return HeldOut(
        validator(calibration.parent, scratch / "all"),
        SampleSet(scratch / "scales").write(islice(samples, for_scales)),
        validator(scratch / "inputs", scratch / "outputs"),
    )


def _halves(samples: SampleSet) -> tuple[int, int]:
    """Where the first half ends and the second starts. No item or group is parted."""
    keys = [sample.group or sample.number for sample in samples]
    starts = [at for at in range(len(keys)) if not at or keys[at] != keys[at - 1]]
    half = max(1, len(starts) // 2)
    return [*starts, len(keys)][half], starts[-half]


def _for_search(tolerance: Tolerance) -> Tolerance:
    tighter = tolerance.with_limits(_with_margin)
    # So few samples have another score than all do, so only a loss carries over.
    tighter.scores = {name: _loss_only(own) for name, own in tolerance.scores.items()}
    tighter.by_recipe = {name: _for_search(own) for name, own in tolerance.by_recipe.items()}
    return tighter


def _loss_only(limits: ScoreLimits) -> ScoreLimits:
    is_error = limits.at_most is not None and limits.at_least is None
    return ScoreLimits(
        at_most=NO_LIMIT if is_error else None,
        max_loss=None if limits.max_loss is None else MARGIN * limits.max_loss,
    )


def _with_margin(limits: Limits) -> Limits:
    tighter = {key: MARGIN * getattr(limits, key) for key in (*ERRORS, "max_metric_drop")}
    tighter["min_likely_agreement"] = 1 - MARGIN * (1 - limits.min_agreement)
    if limits.min_cosine is not None:
        tighter["min_cosine"] = 1 - MARGIN * (1 - limits.min_cosine)
    return limits.model_copy(update=tighter)
