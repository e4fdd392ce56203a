"""Bringing a quantised graph within its budget, by emulation on held-out samples."""

import functools
import math
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import get_args

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.lower import Lowered, Lowering
from trtforge.compiler.precision.quantizers import quantized_types
from trtforge.core.config.recipe import Calibration
from trtforge.core.errors import UnsupportedError, listed
from trtforge.core.precisions import CALIBRATED
from trtforge.core.records.graph import Goal
from trtforge.evaluate.search.kept_layers import Kept, by_error_for_work, fewest_to_keep
from trtforge.evaluate.search.sensitivity import Sensitivity
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.held_out import HeldOut, hold_out
from trtforge.evaluate.validate.validator import Validator
from trtforge.evaluate.validate.witnesses import emulated_witness
from trtforge.runtime.program import driven

BATCH = 4
RANKING_FEEDS = 8


def lower_within(goal: Goal, lowering: Lowering, prepared: Path) -> Lowered:
    """Try the other calibration methods, then keep layers of the best one at a higher precision."""
    if quantized_types(lowering.source):
        return lowering.lower()
    interface, samples = lowering.interface, lowering.calibration
    where, batch = f"{len(samples)} calibration samples", interface.only_batch or BATCH
    with tempfile.TemporaryDirectory() as scratch:
        graph = prepared / files.MODEL
        found = _repair(
            lowering, hold_out(graph, interface, samples.folder, goal, batch, Path(scratch))
        )
    if found is None:
        lowered = lowering.lower()
        methods = "each calibration method, and then " * (lowering.precision in CALIBRATED)
        lowered.notes.append(
            f"Repair tried {methods}more and more layers at 16 bits. Nothing that leaves a layer "
            f"in {lowering.precision} meets the budget on {where}."
        )
        return lowered
    best, kept = found
    method, whole = best.settings.calibration, lowering.calibrated_by(best.settings.calibration)
    lowered = whole.lower(kept.fp32, kept.half)
    changes = [f"{method} calibration"] if method != lowering.settings.calibration else []
    changes += [f"at 16 bits {listed(kept.half, most=40)}"] if kept.half else []
    if changes:
        lowered.repaired = True
        lowered.notes.append(f"Repaired on {where}: {', and '.join(changes)}.")
    else:
        lowered.notes.append(f"Repair changed nothing, since the budget holds on {where}.")
    return lowered


def _repair(lowering: Lowering, held_out: HeldOut) -> tuple[Lowering, Kept] | None:
    """A lowering, and the layers to keep in it, that meet the goal."""
    own, calibrates = lowering.settings.calibration, lowering.precision in CALIBRATED
    validator = held_out.unseen if calibrates else held_out.all
    errors: dict[Lowering, float] = {}
    for method in dict.fromkeys([own, *(get_args(Calibration) if calibrates else ())]):
        each = lowering.calibrated_by(method, held_out.for_scales if calibrates else None)
        try:
            accuracy = emulated_accuracy(each, validator, each.lower().model)
        except UnsupportedError:
            if method == own:
                raise
            continue
        if not accuracy.problems:
            return each, Kept([], [], 1)
        errors[each] = math.inf if accuracy.broken else accuracy.relative_error or 0
    best = min(errors, key=lambda each: errors[each])
    kept = layers_to_keep(best, functools.partial(emulated_accuracy, best, validator))
    return None if kept is None else (best, kept)


def layers_to_keep(lowering: Lowering, judge: Callable[[ModelProto], Accuracy]) -> Kept | None:
    """The fewest that pass, ranked on the calibration samples."""
    feeds = list(islice(lowering.feeds(), RANKING_FEEDS))
    ranking = Sensitivity(lowering, feeds, {*lowering.kept_fp32, *lowering.kept_16bit}).ranking()
    return fewest_to_keep(lowering, judge, by_error_for_work(ranking, lowering.costs))


def emulated_accuracy(lowering: Lowering, validator: Validator, model: ModelProto) -> Accuracy:
    """The accuracy of a lowering with some layers kept, on the CPU."""
    graph = emulator(model, lowering.tf32, lowering.settings.onnxruntime_ops)
    witness = emulated_witness(lambda: model, lowering.tf32, lowering.settings.onnxruntime_ops)
    return validator.measure(driven(validator.interface, graph), witness)
