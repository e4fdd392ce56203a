"""Bringing a quantised graph within its budget, by emulation on held-out samples."""

import functools
import math
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import get_args

from onnx import ModelProto

from trtforge.config.recipe import Calibration
from trtforge.errors import UnsupportedError, listed
from trtforge.graph import files
from trtforge.precision.emulate import emulator
from trtforge.precision.lower import Lowered, Lowering
from trtforge.precision.quantizers import quantized_types
from trtforge.precisions import CALIBRATED
from trtforge.search.kept_layers import fewest_to_keep
from trtforge.search.sensitivity import Sensitivity
from trtforge.validate.findings import Accuracy
from trtforge.validate.held_out import HeldOut, hold_out
from trtforge.validate.settings import Goal
from trtforge.validate.validator import Validator

BATCH = 4
RANKING_FEEDS = 8
# A layer with no multiply-adds still costs a cast to keep: this share of an average layer's work.
LEAST_COST = 0.1


def lower_within(goal: Goal, lowering: Lowering, prepared: Path) -> Lowered:
    """Try the other calibration methods, then keep layers of the best one at 16 bits."""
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
        lowered.notes.append(f"No choice of layers to keep meets the budget on {where}.")
        return lowered
    method, kept = found
    lowered = lowering.calibrated_by(method).lower(keep_16bit=kept)
    changes = [f"{method} calibration"] if method != lowering.settings.calibration else []
    changes += [f"at 16 bits {listed(kept, most=40)}"] if kept else []
    if changes:
        lowered.notes.append(f"Repaired on {where}: {', and '.join(changes)}.")
    return lowered


def _repair(lowering: Lowering, held_out: HeldOut) -> tuple[Calibration, list[str]] | None:
    """The method and the layers to keep that meet the goal."""
    own, calibrates = lowering.settings.calibration, lowering.precision in CALIBRATED
    validator = held_out.unseen if calibrates else held_out.all
    judge = functools.partial(emulated_accuracy, lowering, validator)
    errors: dict[Lowering, float] = {}
    for method in dict.fromkeys([own, *(get_args(Calibration) if calibrates else ())]):
        each = lowering.calibrated_by(method, held_out.for_scales)
        try:
            accuracy = judge(each.lower().model)
        except UnsupportedError:
            if method == own:
                raise
            continue
        if not accuracy.problems:
            return method, []
        errors[each] = math.inf if accuracy.broken else accuracy.relative_error or 0
    best = min(errors, key=lambda each: errors[each])
    kept = layers_to_keep(best, judge)
    return None if kept is None else (best.settings.calibration, kept)


def layers_to_keep(lowering: Lowering, judge: Callable[[ModelProto], Accuracy]) -> list[str] | None:
    """Errors add in squares, so layers are kept in order of squared error for their work."""
    feeds, costs = list(islice(lowering.feeds(), RANKING_FEEDS)), lowering.costs
    ranking = Sensitivity(lowering, feeds, {*lowering.kept_fp32, *lowering.kept_16bit}).ranking()
    least = 1 + LEAST_COST * sum(costs.values()) / max(1, len(costs))
    ranking.sort(key=lambda entry: -(entry[1] ** 2) / (least + costs.get(entry[0], 0)))
    kept = fewest_to_keep(lowering, judge, [layer for layer, _ in ranking])
    return kept.half if kept else None


def emulated_accuracy(lowering: Lowering, validator: Validator, model: ModelProto) -> Accuracy:
    """The accuracy of a lowering with some layers kept, on the CPU."""
    return validator.measure(emulator(model, lowering.tf32, lowering.settings.onnxruntime_ops))
