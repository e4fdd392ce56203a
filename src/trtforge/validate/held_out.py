"""Validation on the calibration samples, so that a search never sees those that judge it."""

import functools
from pathlib import Path

from trtforge.batching import Interface
from trtforge.config.limits import ERRORS, Limits, Tolerance
from trtforge.config.settings import Goal
from trtforge.datasets.description import CalibrationInfo, DatasetInfo
from trtforge.graph import files
from trtforge.samples import SampleSet
from trtforge.validate.reference import Reference, ReferenceInfo, batch_reference, checked
from trtforge.validate.trial import Trial

# A search stops at the first pass, which unseen samples would fail half of the time.
MARGIN = 0.9


def held_out_trial(
    graph: Path, interface: Interface, calibration: Path, goal: Goal, batch: int, scratch: Path
) -> Trial:
    """`graph` is the prepared one. Its outputs are kept in `scratch`."""
    about, samples = CalibrationInfo.load(calibration), SampleSet(calibration)
    libraries = goal.onnxruntime_ops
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
        witnesses=reference.witnesses,
        rounding=reference.rounding,
    )
    SampleSet(scratch / calibration.name).write(checked(reference.run(samples), info))
    info.save(scratch)
    tolerance = Tolerance(
        default=_with_margin(goal.tolerance.default),
        outputs={name: _with_margin(own) for name, own in goal.tolerance.outputs.items()},
    )
    opener = functools.partial(batch_reference, graph, libraries)
    return Trial(calibration.parent, scratch, interface, batch, tolerance, goal.metric, opener)


def _with_margin(limits: Limits) -> Limits:
    tighter = {key: MARGIN * getattr(limits, key) for key in (*ERRORS, "max_metric_drop")}
    tighter["min_likely_agreement"] = 1 - MARGIN * (1 - limits.min_agreement)
    if limits.min_cosine is not None:
        tighter["min_cosine"] = 1 - MARGIN * (1 - limits.min_cosine)
    return limits.model_copy(update=tighter)
