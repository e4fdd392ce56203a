"""What an export may know of the parameters."""

from trtforge.core.config.data import Range, TorchInput
from trtforge.core.config.fields import Settings


class ExportSettings(Settings):
    """The settings of the export stage."""

    source: str
    revision: str | None = None
    checkpoint: str | None = None
    inputs: dict[str, TorchInput] = {}
    shapes: dict[str, Range] = {}
    opset: int = 20
