"""What the stages that read and fit a graph are given, and what they leave for later ones."""

from typing import ClassVar

from trtforge.batching import Interface
from trtforge.config.fields import Settings
from trtforge.stored import Document


class GraphSettings(Settings):
    onnxruntime_ops: list[str] = []


class CheckInfo(Document):
    FILE: ClassVar[str] = "check.json"

    shape_inputs: list[str]
    refused: bool = False
    """TensorRT does not take the graph whole."""


class PreparedInfo(Document):
    FILE: ClassVar[str] = "prepared.json"

    interface: Interface
    notes: list[str]
