"""What validation may know of the parameters."""

from trtforge.config.limits import Tolerance
from trtforge.engine.settings import Gpu
from trtforge.graph.records import GraphSettings


class Goal(GraphSettings):
    """What an engine has to meet."""

    tolerance: Tolerance
    metric: str | None = None


class ValidateSettings(Goal):
    always_emulate: bool = False
    gpu: Gpu | None = None
    fingerprint: str = ""
