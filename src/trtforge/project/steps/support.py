"""Which operators this TensorRT builds at one precision."""

from pathlib import Path

from trtforge.core.config.fields import Settings
from trtforge.core.precisions import QUANTIZED
from trtforge.core.records.hardware import Target
from trtforge.core.records.lowered import Support


class SupportSettings(Settings):
    """The precision to probe, and the TensorRT to probe it with."""

    precision: str
    target: Target


def run(settings: SupportSettings, *, out: Path) -> None:
    """Write which operators can be quantised. At other precisions, the build itself tells."""
    support = Support()
    if settings.precision in (*QUANTIZED, "auto"):
        from trtforge.compiler.build.support import probe_support

        if settings.precision == "auto":
            support.others = {p: probe_support(p, settings.target).operators for p in QUANTIZED}
        else:
            support = probe_support(settings.precision, settings.target)
    support.save(out)
