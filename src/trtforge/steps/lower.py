"""The prepared graph at one precision."""

import importlib
import shutil
from pathlib import Path

from trtforge.config.settings import LowerSettings
from trtforge.engine.support import Support
from trtforge.errors import UnsupportedError
from trtforge.graph import files
from trtforge.precision.lower import Lowering
from trtforge.samples import SampleSet
from trtforge.steps.records import AUTO_INPUTS, LoweredInfo, PreparedInfo


def open_lowering(
    settings: LowerSettings, prepared: Path, calibration: Path, support: Path
) -> Lowering:
    source, interface = files.load(prepared / files.MODEL), PreparedInfo.load(prepared).interface
    return Lowering(
        source, interface, SampleSet(calibration), settings, Support.load(support).operators
    )


def run(
    settings: LowerSettings, *, prepared: Path, calibration: Path, support: Path, out: Path
) -> None:
    info = LoweredInfo(
        precision=settings.precision, interface=PreparedInfo.load(prepared).interface
    )
    if settings.precision == "auto":
        # Its search is for one batch size, so it happens in the build, which reads only `out`.
        for folder, name in zip((prepared, calibration, support), AUTO_INPUTS, strict=True):
            shutil.copytree(folder, out / name, copy_function=shutil.copyfile)
        return info.save(out)
    try:
        lowering = open_lowering(settings, prepared, calibration, support)
        if settings.repair:
            # Imported by name, so that its code is in the cache key only of the cells that use it.
            repair = importlib.import_module("trtforge.steps.repair")
            lowered = repair.lower_within(settings.repair, lowering, prepared)
        else:
            lowered = lowering.lower()
    except UnsupportedError as error:
        info.unsupported = str(error)
    else:
        files.save(lowered.model, out)
        info.shares, info.notes = lowered.shares, lowered.notes
    info.save(out)
    for line in [info.unsupported] if info.unsupported else info.notes:
        print(line)
