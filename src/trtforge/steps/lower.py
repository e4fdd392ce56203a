"""The prepared graph at one precision."""

from pathlib import Path

from trtforge.config.settings import LowerSettings
from trtforge.datasets.description import CalibrationInfo
from trtforge.engine.support import Support
from trtforge.errors import UnsupportedError
from trtforge.graph import files
from trtforge.precision.lower import EIGHT_BIT, Lowering
from trtforge.precision.quantizers import quantized_types
from trtforge.samples import SampleSet
from trtforge.steps.records import LoweredInfo, PreparedInfo


def open_lowering(
    settings: LowerSettings, prepared: Path, calibration: Path, support: Path
) -> Lowering:
    source, interface = files.load(prepared / files.MODEL), PreparedInfo.load(prepared).interface
    calibrates = settings.precision in EIGHT_BIT and not quantized_types(source)
    if calibrates and CalibrationInfo.load(calibration).unasked_random:
        raise UnsupportedError(
            f"{settings.precision} needs calibration, and random data gives wrong scales.",
            "Give real `data`, or set `calibration_data: sample:random` to measure speed only.",
        )
    return Lowering(
        source, interface, SampleSet(calibration), settings, Support.load(support).operators
    )


def run(
    settings: LowerSettings, *, prepared: Path, calibration: Path, support: Path, out: Path
) -> None:
    info = LoweredInfo(
        precision=settings.precision, interface=PreparedInfo.load(prepared).interface
    )
    try:
        lowered = open_lowering(settings, prepared, calibration, support).lower()
    except UnsupportedError as error:
        info.unsupported = str(error)
    else:
        files.save(lowered.model, out)
        info.shares, info.notes = lowered.shares, lowered.notes
    info.save(out)
    for line in [info.unsupported] if info.unsupported else info.notes:
        print(line)
