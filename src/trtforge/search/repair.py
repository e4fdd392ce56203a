"""Bringing a quantised graph within its budget, by emulation on held-out samples."""

import functools
import math
from collections.abc import Callable
from itertools import islice
from typing import get_args

from onnx import ModelProto

from trtforge.config.params import Calibration
from trtforge.errors import UnsupportedError, listed
from trtforge.precision.emulate import emulator
from trtforge.precision.lower import Lowered, Lowering
from trtforge.search.keeping import fewest_to_keep
from trtforge.search.sensitivity import Sensitivity
from trtforge.validate.findings import Accuracy
from trtforge.validate.trial import Trial

RANKING_FEEDS = 8
# A layer with no multiply-adds still costs a cast to keep: this share of an average layer's work.
LEAST_COST = 0.1


def repaired(lowering: Lowering, trial: Trial) -> Lowered:
    """Try the other calibration methods, then keep layers of the best one at 16 bits."""
    judge = functools.partial(emulated_accuracy, lowering, trial)
    own, where = lowering.settings.calibration, f"{len(lowering.calibration)} calibration samples"
    others = [] if lowering.precision == "int4" else sorted({*get_args(Calibration)} - {own})
    errors: dict[Lowering, float] = {}
    for each in (lowering, *map(lowering.calibrated_by, others)):
        try:
            lowered = each.lower()
        except UnsupportedError:
            if each is lowering:
                raise
            continue
        accuracy = judge(lowered.model)
        if not accuracy.problems:
            changed = f"Repaired on {where}: {each.settings.calibration} calibration."
            lowered.notes += [] if each is lowering else [changed]
            return lowered
        errors[each] = math.inf if accuracy.broken else accuracy.relative_error or 0
    best = min(errors, key=lambda each: errors[each])
    if (kept := layers_to_keep(best, judge)) is None:
        lowered = lowering.lower()
        lowered.notes.append(f"No choice of layers to keep meets the budget on {where}.")
        return lowered
    lowered = best.lower(keep_16bit=kept)
    method = f"{best.settings.calibration} calibration, and " if others else ""
    lowered.notes.append(f"Repaired on {where}: {method}at 16 bits {listed(kept, most=40)}.")
    return lowered


def layers_to_keep(lowering: Lowering, judge: Callable[[ModelProto], Accuracy]) -> list[str] | None:
    """Errors add in squares, so layers are kept in order of squared error for their work."""
    feeds, costs = list(islice(lowering.feeds(), RANKING_FEEDS)), lowering.costs
    ranking = Sensitivity(lowering, feeds, {*lowering.kept_fp32, *lowering.kept_16bit}).ranking()
    least = 1 + LEAST_COST * sum(costs.values()) / max(1, len(costs))
    ranking.sort(key=lambda entry: -(entry[1] ** 2) / (least + costs.get(entry[0], 0)))
    kept = fewest_to_keep(lowering, judge, [layer for layer, _ in ranking])
    return kept.half if kept else None


def emulated_accuracy(lowering: Lowering, trial: Trial, model: ModelProto) -> Accuracy:
    return trial.measure(emulator(model, lowering.tf32, lowering.settings.onnxruntime_ops))
