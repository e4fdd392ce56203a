"""What lowering may know of the parameters."""

from trtforge.config.recipe import Calibration
from trtforge.engine.settings import Runtime
from trtforge.graph.records import GraphSettings
from trtforge.validate.settings import Goal


class LowerSettings(GraphSettings):
    precision: str
    runtime: Runtime | None = None
    """Set where the graph depends on which one builds it."""
    calibration: Calibration = "max"
    repair: Goal | None = None
    keep_fp32: list[str] = []
    keep_16bit: list[str] = []
