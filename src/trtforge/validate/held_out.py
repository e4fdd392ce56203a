"""Validation on the calibration samples, so that a search never sees those that judge it."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trtforge.batching import Interface
from trtforge.config.limits import ERRORS, Limits, Tolerance
from trtforge.datasets.description import CalibrationInfo, DatasetInfo
from trtforge.graph import files
from trtforge.samples import SampleSet
from trtforge.validate.prepared import PreparedReference
from trtforge.validate.records import ReferenceInfo
from trtforge.validate.reference import Reference, checked
from trtforge.validate.settings import Goal
from trtforge.validate.validator import Validator

# A search stops at the first pass, which unseen samples would fail half of the time.
MARGIN = 0.9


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
    libraries, half = goal.onnxruntime_ops, max(1, len(samples) // 2)
    reference = Reference(
        files.load(graph), interface.inputs, interface, samples.first(8), libraries
    )
    data = DatasetInfo(
        data="calibration",
        inputs=about.inputs,
        sets=[calibration.name],
        evaluation_samples=0,
        calibration_samples=len(samples),
        labelled=False,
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
    tolerance = Tolerance(
        default=_with_margin(goal.tolerance.default),
        outputs={name: _with_margin(own) for name, own in goal.tolerance.outputs.items()},
    )
    prepared = PreparedReference(graph, libraries)

    def validator(inputs: Path, outputs: Path) -> Validator:
        info.save(outputs)
        return Validator(inputs, outputs, interface, batch, tolerance, goal.metric, prepared)

    expected = SampleSet(scratch / "all" / calibration.name)
    expected.write(checked(reference.run(samples), info))
    for name, whole in (("inputs", samples), ("outputs", expected)):
        SampleSet(scratch / name / calibration.name).write(islice(whole, len(samples) - half, None))
    about.save(scratch / "scales")
    return HeldOut(
        validator(calibration.parent, scratch / "all"),
        SampleSet(scratch / "scales").write(islice(samples, half)),
        validator(scratch / "inputs", scratch / "outputs"),
    )


def _with_margin(limits: Limits) -> Limits:
    tighter = {key: MARGIN * getattr(limits, key) for key in (*ERRORS, "max_metric_drop")}
    tighter["min_likely_agreement"] = 1 - MARGIN * (1 - limits.min_agreement)
    if limits.min_cosine is not None:
        tighter["min_cosine"] = 1 - MARGIN * (1 - limits.min_cosine)
    return limits.model_copy(update=tighter)
