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
    task: str | None = None
    """The user's, but only where it changes what is exported. See `Source.export_task`."""
