"""What the stages that read and fit a graph are given, and what they leave for later ones."""

from typing import ClassVar

from trtforge.core.batching import Interface
from trtforge.core.config.fields import Settings
from trtforge.core.config.limits import Tolerance
from trtforge.core.stored import Document


class GraphSettings(Settings):
    """The settings of any stage that runs a graph in ONNX Runtime."""

    onnxruntime_ops: list[str] = []


class Goal(GraphSettings):
    """What an engine has to meet."""

    tolerance: Tolerance
    metric: str | None = None


class CheckInfo(Document):
    """What TensorRT's parser made of the exported graph."""

    FILE: ClassVar[str] = "check.json"

    shape_inputs: list[str]
    refused: bool = False
    """TensorRT does not take the graph whole."""


class PreparedInfo(Document):
    """The interface of the prepared graph, and what was done to it."""

    FILE: ClassVar[str] = "prepared.json"

    interface: Interface
    notes: list[str]
