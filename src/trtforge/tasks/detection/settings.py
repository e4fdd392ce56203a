"""What the user says, and what is found out, about how a detector's outputs hold its boxes."""

from typing import Annotated, Literal

from trtforge.core.config.fields import AnyCase, Fraction
from trtforge.tasks.activation import ScoreOptions
from trtforge.tasks.task import Task, TaskMetadata

Layout = Literal["queries", "dense", "yolov8", "yolov5", "rows", "lists"]


class BoxOptions(ScoreOptions):
    """A key that the user leaves out is found from the model."""

    layout: Annotated[Layout, AnyCase] | None = None
    box_format: Annotated[Literal["xyxy", "yxyx", "xywh", "cxcywh"], AnyCase] | None = None
    box_units: Annotated[Literal["pixels", "fractions"], AnyCase] | None = None
    min_score: Fraction | None = None
    max_iou: Fraction | None = None


class BoxMetadata(TaskMetadata):
    """What the outputs and the model's processor showed."""

    count: int = 0
    """The number of classes, where the outputs have a score for each."""
    logits: bool = False
    """Whether the scores need a sigmoid."""
    no_object: bool = False
    """Whether a query's last logit stands for no object."""
    transposed: bool = False
    """Whether a head has a column for each candidate, and not a row."""
    most_boxes: int | None = None
    """How many the model's processor keeps."""
    objectness: bool | None = None
    """Whether a YOLO head scores each candidate as an object, where the model's source says."""
    beside_boxes: Literal["masks", "keypoints", "angles"] | None = None
    """What a YOLO head gives with each box, where the model's source says."""
    min_score: float | None = None
    """The score from which boxes are served, unless the user or a call says otherwise.

    A source may state it. Bundles of earlier releases have none, and serve all that is scored.
    """


class BoxTask(Task):
    """A task whose outputs hold boxes."""

    Options, Metadata = BoxOptions, BoxMetadata
    options: BoxOptions
    metadata: BoxMetadata
