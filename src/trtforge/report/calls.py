"""The row of a model with `call`, from the verdict on its whole program."""

from pathlib import Path

from trtforge.core.precisions import calibrates
from trtforge.core.records.call import CallProgram
from trtforge.core.records.library import LibraryTiming
from trtforge.core.stored import digest, sha256
from trtforge.evaluate.calls.records import CallTiming, CallValidation
from trtforge.evaluate.validate.rebuilt import REBUILT
from trtforge.report.results import ModelSummary, Results, Row


def add_call(results: Results, cell: tuple[str, str, int], validation: Path, timed: Path) -> None:
    """Add one cell's row, and what it shows of its model."""
    (model, precision, batch), found = cell, CallValidation.load(validation)
    timing = CallTiming.load(timed) if (timed / CallTiming.FILE).exists() else CallTiming()
    results.timed_at = max(filter(None, (results.timed_at, timing.timed_at)), default=None)
    row = Row(
        model=model,
        precision=precision.lower(),
        batch=batch,
        **found.model_dump(include={"status", "reason", "validated_on", "gpu"}),
        accuracy=found.accuracy,
        modules=found.modules,
        latency_ms=timing.latency_ms,
        samples_per_second=timing.samples_per_second,
        notes=[f"In {each.module}: {note}" for each in found.modules for note in each.notes],
    )
    if found.status == "passed":
        program = validation / REBUILT / CallProgram.FILE
        row.engine, row.engine_sha256 = program.as_posix(), sha256(program)
        row.engine_bytes = sum(each.engine_bytes or 0 for each in found.modules)
    results.results.append(row)
    summary = results.models.setdefault(
        model,
        ModelSummary(
            data=found.data,
            task=None,
            labelled=False,
            evaluation_samples=found.items,
            calibration_samples=0,
            source_sha256=digest(found.program.weights),
        ),
    )
    if calibrates(precision):
        summary.calibration_samples = summary.held_out = found.held_out
    if timing.eager:
        summary.library = summary.library or LibraryTiming(library="PyTorch", gpu=timing.gpu)
        if all(each.batch != batch for each in summary.library.speeds):
            summary.library.speeds.append(timing.eager)
