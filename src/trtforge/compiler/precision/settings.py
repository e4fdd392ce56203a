"""What lowering may know of the parameters."""

from trtforge.core.config.recipe import Calibration
from trtforge.core.records.graph import Goal, GraphSettings
from trtforge.core.records.hardware import Runtime


class LowerSettings(GraphSettings):
    """The settings that a lowered graph depends on."""

    precision: str
    runtime: Runtime | None = None
    """Set where the graph depends on which one builds it."""
    calibration: Calibration = "max"
    repair: Goal | None = None
    keep_fp32: list[str] = []
    keep_16bit: list[str] = []
