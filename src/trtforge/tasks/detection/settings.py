"""What the user says, and what is found out, about how a detector's outputs hold its boxes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from trtforge.core.config.fields import AnyCase, Fraction
from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.activation import ScoreOptions
from trtforge.tasks.detection import geometry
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
    takes_sigmoid: bool = False
    """Whether a query's logits are known to stand each for itself, even if one is to spare."""
    extra: int = 0
    """How many values a YOLO head has after each box's scores, such as mask coefficients."""
    transposed: bool = False
    """Whether a head has a column for each candidate, and not a row."""
    most_boxes: int | None = None
    """How many the model's processor keeps."""
    least_score: float = 0
    """The score under which the model's own NMS dropped a box."""
    suppresses_any_class: bool = False
    """Whether a box suppresses those of other classes too."""
    scores_every_class: bool = False
    """Whether, for the scores alone, a candidate is a box of each class and not of its best."""
    scores_uncut_boxes: bool = False
    """Whether, for the scores on YOLO's labels alone, an object may reach past the image's edge."""
    has_yolo_labels: bool = False
    """Whether the labels are YOLO's, which are scored by its conventions and not by COCO's."""
    objectness: bool | None = None
    """Whether a YOLO head scores each candidate as an object, where the model's source says."""
    beside_boxes: Literal["masks", "keypoints", "angles"] | None = None
    """What a YOLO head gives with each box, where the model's source says."""
    min_score: float | None = None
    """The score from which boxes are served, unless the user or a call says otherwise.

    A source may state it. Bundles of earlier releases have none, and serve all that is scored.
    """


class BoxTask(Task):
    """A task whose outputs hold boxes. These members say how a box, and what it has, is read."""

    Options, Metadata = BoxOptions, BoxMetadata
    options: BoxOptions
    metadata: BoxMetadata
    part: ClassVar[str | None] = None
    """What it gives with each box, as `beside_boxes` names it."""
    suppresses_greedily: ClassVar[bool] = True
    """Whether only a box that is kept suppresses others. Otherwise any better box does."""

    def fix_options(self, own: Mapping[str, Any], gives: str) -> None:
        """Set the options that hold for any model which `gives` this, and refuse the user's own."""
        for key in ("max_iou", *own):
            if getattr(self.options, key) not in (None, own.get(key)):
                raise TrtforgeError(
                    f"postprocess.{key} has no effect: the model gives {gives}.", "Remove it."
                )
        self.options = self.options.model_copy(update=own)

    def overlaps(self, first: Array, second: Array) -> Array:
        """How far objects overlap, pair by pair, from 0 to 1. Each is a row of `decoding`."""
        return geometry.box_overlaps(first, second)

    def find_parts(self, outputs: Arrays, classes: int | None) -> None:
        """Record any output that holds the parts, and `metadata.extra` if a YOLO head has some."""

    def points(self, boxes: Array, extras: Array, size: tuple[int, int]) -> Array | None:
        """Any positions beyond its corners that each candidate has, `[N, points, 2]`.

        They and the `boxes` are in the pixels of an input of this size.
        """
        return None

    def coco_fields(self, annotation: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """What a label holds beyond its class and its box, from an annotation of a COCO file."""
        return {}

    def yolo_fields(self, values: Sequence[float], size: tuple[int, int]) -> dict[str, Any]:
        """A label's `box` and any further fields, from the values after a line's class."""
        if len(values) == 4:
            return {"box": geometry.yolo_box(values, size)}
        if len(values) < 6 or len(values) % 2:
            raise TrtforgeError("this is no box.", "Write: class, x, y, width, height.")
        return {"box": geometry.bounds(geometry.yolo_polygon(values, size))}
