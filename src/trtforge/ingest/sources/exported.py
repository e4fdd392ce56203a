"""What an export yields besides the graph."""

from dataclasses import dataclass
from typing import Any, ClassVar

from onnx import ModelProto

from trtforge.core.batching import DriverRecord, Noise
from trtforge.core.config.data import AudioPreprocess, ImagePreprocess, Range
from trtforge.core.records.preprocessing import Edges, Kind, TextRules
from trtforge.core.stored import Document

PROCESSOR = "processor"


class ExportInfo(Document):
    """What a source knows of its model: its task, its processing and its driver."""

    FILE: ClassVar[str] = "export.json"

    task: str | None = None
    classes: list[list[str]] = []
    """For each class, the names that it goes by. The first is for display."""
    preprocess: ImagePreprocess | None = None
    crop_rounds_down: bool = False
    edges: Edges | None = None
    stride: int | None = None
    audio: AudioPreprocess | None = None
    text: TextRules | None = None
    metadata: dict[str, Any] = {}
    """What the source knows of the fields of its task's `Metadata`."""
    postprocess: dict[str, Any] = {}
    """What it knows of its task's `Options`. The user's own keys come before these."""
    validates_on_split: bool = False
    """Whether its library takes a folder of `train` and `val`, and scores only the latter."""
    license: str | None = None
    processor: Kind | None = None
    """The kind of Hugging Face processor saved in the `processor` folder."""
    default_sizes: dict[str, int] = {}
    default_ranges: dict[str, Range] = {}
    size_limits: dict[str, int] = {}
    noise: dict[str, Noise] = {}
    """The inputs that stand for random operators."""
    driver: DriverRecord = DriverRecord()
    framework_error: float | None = None
    """The largest relative error between the graph and its framework."""
    notes: list[str] = []


@dataclass
class Exported:
    """An ONNX graph, with what its source knows of it and any processor to save."""

    model: ModelProto
    info: ExportInfo
    processor: Any = None
