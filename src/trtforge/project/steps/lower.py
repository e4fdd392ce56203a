"""The prepared graph at one precision."""

import importlib
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.compiler.precision.lower import open_lowering
from trtforge.compiler.precision.settings import LowerSettings
from trtforge.core.errors import UnsupportedError
from trtforge.core.logs import log
from trtforge.core.records.graph import PreparedInfo
from trtforge.core.records.lowered import LoweredInfo


def run(
    settings: LowerSettings, *, prepared: Path, calibration: Path, support: Path, out: Path
) -> None:
    """Write the lowered graph, or why there is none.

    Modules that few cells need are imported by name, so that only their cache keys hold them.
    """
    interface = PreparedInfo.load(prepared).interface
    info = LoweredInfo(precision=settings.precision, interface=interface)
    try:
        lowering = open_lowering(settings, prepared, calibration, support, lean=not settings.repair)
        if settings.repair:
            repair = importlib.import_module("trtforge.evaluate.search.repair")
            lowered = repair.lower_within(settings.repair, lowering, prepared)
        else:
            lowered = lowering.lower()
    except UnsupportedError as error:
        info.unsupported = str(error)
    else:
        files.save(lowered.model, out)
        info.shares, info.notes = lowered.shares, lowered.notes
        info.tf32, info.repaired = lowered.tf32, lowered.repaired
    info.save(out)
    for line in [info.unsupported] if info.unsupported else info.notes:
        log.info(line)
