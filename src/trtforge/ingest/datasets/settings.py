"""What the reading of data may know of the parameters."""

from typing import Any, Literal

from trtforge.core.config.data import AudioPreprocess, Dataset, ImagePreprocess, Range
from trtforge.core.records.graph import GraphSettings


class DatasetSettings(GraphSettings):
    """The settings of the dataset stage."""

    data: str
    calibration_data: str | None = None
    labels: str | None = None
    classes: str | list[str] | None = None
    preprocess: ImagePreprocess | None = None
    preprocess_keys: list[str] = []
    """Those that the user wrote. The others hold their defaults."""
    audio: AudioPreprocess | None = None
    postprocess: dict[str, Any] = {}
    tokenizer: str | None = None
    shapes: dict[str, Range] = {}
    buckets: int | None = None
    batch_axis: dict[str, int | Literal["none"]] = {}
    task: str | None = None
    has_metric: bool = False
    sampling: Dataset = Dataset()
