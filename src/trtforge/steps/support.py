"""Which operators this TensorRT builds at one precision."""

from pathlib import Path

from trtforge.config.settings import SupportSettings
from trtforge.engine.support import EIGHT_BIT, Support, probe_support


def run(settings: SupportSettings, *, out: Path) -> None:
    # Only 8-bit lowering has a choice to make. For the rest, the build itself tells.
    if settings.precision in EIGHT_BIT:
        probe_support(settings.precision, settings.target).save(out)
    else:
        Support(operators={}).save(out)
