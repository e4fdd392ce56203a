"""The part of the lower step that only a precision with a budget to meet needs."""

import tempfile
from pathlib import Path

from trtforge.config.settings import Goal
from trtforge.graph import files
from trtforge.precision.lower import Lowered, Lowering
from trtforge.precision.quantizers import quantized_types
from trtforge.search.repair import repaired
from trtforge.validate.held_out import held_out_trial

BATCH = 4


def lower_within(goal: Goal, lowering: Lowering, prepared: Path) -> Lowered:
    if quantized_types(lowering.source):
        return lowering.lower()
    interface, samples = lowering.interface, lowering.calibration.folder
    with tempfile.TemporaryDirectory() as scratch:
        batch = interface.only_batch or BATCH
        trial = held_out_trial(
            prepared / files.MODEL, interface, samples, goal, batch, Path(scratch)
        )
        return repaired(lowering, trial)
