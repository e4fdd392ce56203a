"""Which operators this TensorRT builds at one precision."""

from pathlib import Path

from trtforge.config.params import QUANTIZED
from trtforge.config.settings import SupportSettings
from trtforge.engine.support import Support, probe_support


def run(settings: SupportSettings, *, out: Path) -> None:
    # Only quantising has a choice to make. For the rest, the build itself tells.
    support = Support()
    if settings.precision in QUANTIZED:
        support = probe_support(settings.precision, settings.target)
    elif settings.precision == "auto":
        support.others = {p: probe_support(p, settings.target).operators for p in QUANTIZED}
    support.save(out)
