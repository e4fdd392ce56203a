"""What an export yields besides the graph."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from onnx import ModelProto

from trtforge.batching import Noise
from trtforge.config.data import ImagePreprocess, Task
from trtforge.stored import Document

PROCESSOR = "processor"


class ExportInfo(Document):
    FILE: ClassVar[str] = "export.json"

    task: Task | None = None
    classes: list[list[str]] = []
    """For each class, the names that it goes by. The first is for display."""
    preprocess: ImagePreprocess | None = None
    processor: Literal["image", "text"] | None = None
    """The kind of Hugging Face processor saved in the `processor` folder."""
    default_sizes: dict[str, int] = {}
    size_limits: dict[str, int] = {}
    noise: dict[str, Noise] = {}
    """The inputs that stand for random operators."""
    framework_error: float | None = None
    """The largest relative error between the graph and its framework."""
    notes: list[str] = []


@dataclass
class Exported:
    model: ModelProto
    info: ExportInfo
    processor: Any = None
