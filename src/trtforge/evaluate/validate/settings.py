"""What validation may know of the parameters."""

from trtforge.compiler.precision.settings import LowerSettings
from trtforge.core.config.fields import Settings
from trtforge.core.config.recipe import InputType
from trtforge.core.records.graph import Goal
from trtforge.core.records.hardware import Gpu


class AskedBudget(Settings):
    """A limit that the user set."""

    path: str
    """In `params.yaml`."""
    key: str
    output: str | None = None
    shared: bool = False
    """It is for several models, of which another may have the figure."""


class RepairSettings(Settings):
    """What it takes to lower a 16-bit cell again, with more layers kept."""

    lower: LowerSettings
    input_type: InputType | None = None
    seconds: float


class ValidateSettings(Goal):
    """The settings of the validate stage."""

    asked: list[AskedBudget] = []
    calibrated: bool = False
    always_emulate: bool = False
    runs_under_load: int = 1
    workaround_seconds: float = 0
    repair: RepairSettings | None = None
    gpu: Gpu | None = None
    fingerprint: str = ""
