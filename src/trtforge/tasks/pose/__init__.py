"""Objects in an image with their keypoints, judged by COCO's keypoint similarity (OKS).

In the image's pixels, a row ends with x, y and a score for each keypoint.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BeforeValidator

from trtforge.core.config.fields import Count
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.activation import are_in_unit_range
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection import Detection, Entry, Ink, geometry, layouts
from trtforge.tasks.detection.decoding import Objects
from trtforge.tasks.detection.pairs import LEAST_MOVE
from trtforge.tasks.detection.settings import BoxMetadata, BoxOptions
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.image_files import open_image
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.pose import top_down
from trtforge.tasks.pose.skeleton import PERSON, VISIBLE, draw_keypoints
from trtforge.tasks.task import Answer, Scale, Used, sigmoid

AREA_OF_BOX = 0.53
"""The share of its box that a person covers on average in COCO, for labels that have no area."""
MOST_IN_COCO = 20
FAR_AWAY = [-1e9, -1e9, 1.0]
SHAPE_KEY = (
    "Set `postprocess: {keypoint_shape: [17, 3]}`: their number, and 2 or 3 values for each."
)


def _as_pair(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class PoseOptions(BoxOptions):
    """Those of a detector, and the shape of an object's keypoints."""

    keypoint_shape: Annotated[tuple[Count, Literal[2, 3]], BeforeValidator(_as_pair)] | None = None


class PoseMetadata(BoxMetadata):
    """That of a detector, and how keypoints are read and scored."""

    is_top_down: bool = False
    """Whether an image shows one object, and the output is a heatmap for each keypoint."""
    keypoint_logits: bool = False
    """Whether a keypoint's score needs a sigmoid."""
    sigmas: list[float] = []
    """How far each keypoint may stray, as a share of its object's size, where the labels say."""


class Pose(Detection):
    """Reads keypoints from the end of a YOLO head, or from an output of their own."""

    heads = {"VitPoseForPoseEstimation": ["heatmaps"]}
    head_metadata = {"is_top_down": True}
    scales = {"pose_map": Scale(0.01), "map": Scale(0.01)}
    part, decides = "keypoints", "the objects"
    likely_settings = (*Detection.likely_settings, "the order of the labels' keypoints")
    Options, Metadata = PoseOptions, PoseMetadata
    options: PoseOptions
    metadata: PoseMetadata
    _labelled_count: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """How many keypoints an object has, and how many values the model gives for each."""
        assert self.options.keypoint_shape
        return self.options.keypoint_shape

    @property
    def resizes_whole_image(self) -> bool:  # type: ignore[override]
        """A top-down model's image lies between its input's pixels."""
        return not self.metadata.is_top_down

    def encode(self, item: Any, note: Note) -> list[Window]:
        """An image."""
        if not self.metadata.is_top_down:
            return super().encode(item, note)
        image, frame = top_down.fitted(open_image(item, note), self._only_size)
        return [Window(self.images.arrays(image, image.height, image.width), frame)]

    def output(self, role: str, outputs: Arrays) -> Array:
        """Heatmaps are read as a head of one row."""
        found = super().output(role, outputs)
        return top_down.as_row(found[0], self._only_size) if self.metadata.is_top_down else found

    @property
    def _only_size(self) -> tuple[int, int]:
        height, width = (span.opt for span in self.preprocessing.sizes)
        return width, height

    def keypoints(self, extras: Array, size: tuple[int, int]) -> Array:
        """`[N, keypoints, 3]`, in the pixels of an input of this size. With no score, that is 1."""
        given = extras.reshape(len(extras), *self.shape)
        found = np.ones((len(extras), self.shape[0], 3))
        found[..., :2] = given[..., :2] * (size if self.options.box_units == "fractions" else 1)
        if self.shape[1] == 3:
            found[..., 2] = (
                sigmoid(given[..., 2]) if self.metadata.keypoint_logits else given[..., 2]
            )
        return found

    def in_image(self, rows: Array, frame: Frame) -> Array:
        """Like a box, a keypoint never leaves the image."""
        points = self.keypoints(rows[:, 6:], frame.input)
        points[..., :2] = frame.in_image(points[..., :2])
        flat = points.reshape(len(rows), 3 * self.shape[0])
        return np.hstack([frame.in_image(rows[:, :4]), rows[:, 4:6], flat])

    def entries(self, rows: Array, found: Objects) -> list[dict[str, Any]]:
        """Each has its keypoints, in the model's order."""
        points = rows[:, 6:].reshape(len(rows), self.shape[0], 3).tolist()
        pairs = zip(super().entries(rows, found), points, strict=True)
        return [entry | {"keypoints": own} for entry, own in pairs]

    def gpu_postprocessor(self) -> Any:
        """As `Task` says. Heatmaps are left to the CPU."""
        from trtforge.tasks.gpu.boxes import PosePostprocessor

        return None if self.metadata.is_top_down else PosePostprocessor

    def settle(self, data: TaskData, items: Sequence[Item], labels: Any) -> None:
        """The labels may say how many keypoints there are, and how they are scored."""
        keys = labels.keys if labels else {}
        with explained("cannot read `kpt_shape` or `kpt_oks_sigmas`.", "Give lists of numbers."):
            self._labelled_count = int(keys["kpt_shape"][0]) if "kpt_shape" in keys else None
            sigmas = np.array(keys.get("kpt_oks_sigmas", self.metadata.sigmas), float).ravel()
        if self.metadata.is_top_down:
            self._settle_heatmaps(data.run(items[0].value))
        else:
            super().settle(data, items, labels)
        count, outputs = self.shape[0], data.run(items[0].value)
        if (
            self.options.layout not in layouts.YOLO
            and "keypoints" not in self.preprocessing.outputs
        ):
            raise self.misfit("no output has the shape of the keypoints", outputs)
        if self._labelled_count not in (None, count):
            raise TrtforgeError(
                f"the model gives {count} keypoints, and the labels have {self._labelled_count}.",
                "Give the labels that it was trained for, or set `labels: none`.",
            )
        if sigmas.size and not (sigmas.size == count and (sigmas > 0).all()):
            raise TrtforgeError(f"`kpt_oks_sigmas` must be {count} numbers above 0.", "Correct it.")
        self.metadata.sigmas = sigmas.tolist()
        scores = layouts.candidates(self, outputs).extras.reshape(-1, *self.shape)[..., 2:]
        if not (self.metadata.is_top_down or are_in_unit_range(scores)):
            self.metadata.keypoint_logits = True
            data.note("The keypoints' scores lie outside 0 to 1, so they get a sigmoid.")

    def _settle_heatmaps(self, outputs: Arrays) -> None:
        ((name, heatmaps),) = outputs.items()
        own = {"layout": "rows", "box_format": "xyxy", "box_units": "pixels"}
        self.fix_options(own | {"keypoint_shape": (heatmaps.shape[1], 3)}, "heatmaps")
        self.preprocessing.outputs["boxes"], self.metadata.extra = name, math.prod(self.shape)

    def find_parts(self, outputs: Arrays, classes: int | None) -> None:
        """They are an output `[N, keypoints, 2 or 3]`, or else the end of the head."""
        own = [a for a in outputs.values() if a.ndim > 2 and a.shape[-1] in (2, 3)]
        named = [a for n, a in outputs.items() if any(w in n.lower() for w in ("keyp", "kp"))]
        own = [a for a in own if a.ndim == 4 or any(a is each for each in named)]
        if own and len(outputs) > 2:
            found = self.find("keypoints", outputs, lambda a: a is own[0])
            self.options.keypoint_shape = found.shape[-2:]
        elif self.options.keypoint_shape is None:
            self.options.keypoint_shape = self._shape_in_head(outputs, classes)
        self.metadata.extra = math.prod(self.shape)

    def _shape_in_head(self, outputs: Arrays, classes: int | None) -> Any:
        """What is left of the head beside a box and its scores, if only one shape fits that."""
        heads = [a for a in outputs.values() if is_float(a.dtype) and a.ndim in (2, 3)]
        if not heads or min(heads[0].shape[-2:]) < 7:
            raise self.misfit("no output has the shape of the keypoints", outputs)
        head: Any = heads[0].reshape(heads[0].shape[-2:])
        is_wide = head.shape[0] < head.shape[1]
        head, before = head.T if is_wide else head, classes and classes + (4 if is_wide else 5)
        if not is_wide and np.array_equal(head[:, 5], np.rint(head[:, 5])):
            before = 6
        left, count = head.shape[1] - before if before else None, self._labelled_count
        if count and left in (None, 2 * count, 3 * count):
            return count, left // count if left else 3
        if left and left > 0 and left % 3 == 0 and are_in_unit_range(head[:, -left:][:, 2::3]):
            return left // 3, 3
        raise TrtforgeError(
            f"the model's head has {head.shape[1]} values for each box, and it is not clear which "
            "of them are keypoints.",
            SHAPE_KEY,
        )

    def coco_fields(self, annotation: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """Its keypoints and its area. An object with no keypoints counts only as a box."""
        count, way_out = self.shape[0], "Give x, y and a visibility for each."
        if self._labelled_count is None:
            raise TrtforgeError(
                "neither it nor any other has `keypoints`.",
                "Give a file such as COCO's person_keypoints_val2017.json, or set `labels: none`.",
            )
        with explained(f"its `keypoints` are not those of {count} points.", way_out):
            given = annotation.get("keypoints") or [0] * 3 * count
            points = np.asarray_chkfinite(given, float).reshape(count, 3)
        with explained("its `area` is no number of pixels.", "Correct it, or leave it out."):
            area = abs(float(np.asarray_chkfinite(annotation.get("area") or 0, float)))
        area = area or AREA_OF_BOX * math.prod(map(float, annotation["bbox"][2:]))
        return {"keypoints": points.tolist(), "area": area}

    def yolo_fields(self, values: Sequence[float], size: tuple[int, int]) -> dict[str, Any]:
        """Its box and its keypoints. With no visibilities, a point at less than 0 is absent."""
        count = self.shape[0]
        if len(values) - 4 not in (2 * count, 3 * count):
            raise TrtforgeError(
                f"{len(values)} values follow the class, and a box with {count} keypoints has "
                f"{4 + 2 * count} or {4 + 3 * count}.",
                "Write: class, x, y, width, height, and then each keypoint's x, y and visibility.",
            )
        box, given = geometry.yolo_box(values[:4], size), np.reshape(values[4:], (count, -1))
        visibility = given[:, 2] if given.shape[1] == 3 else (given >= 0).all(1)
        geometry.check_shares(given[visibility > 0, :2].ravel().tolist(), "a keypoint")
        points = np.column_stack([given[:, :2] * size, visibility])
        return {"box": box, "keypoints": points.tolist(), "area": _area(box)}

    def points(self, boxes: Array, extras: Array, size: tuple[int, int]) -> Array | None:
        """The keypoints' positions. A heatmap with two like peaks may rightly give either."""
        return None if self.metadata.is_top_down else self.keypoints(extras, size)[..., :2]

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Also the positions of those candidates' keypoints."""
        if self.metadata.is_top_down:
            return {self._holder: (actual[self._holder], expected[self._holder])}
        pairs, size = self.pairs(actual, expected), Frame(*about).input
        ours, theirs = (self.keypoints(each, size)[..., :2] for each in pairs.extras())
        return pairs.used() | {f"{self._holder}#keypoints": (ours, theirs)}

    def unread(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The keypoints' scores, which OKS takes no notice of."""
        extras, size = self.pairs(actual, expected).extras(), Frame(*about).input
        ours, theirs = (self.keypoints(each, size)[..., 2] for each in extras)
        return {f"{self._holder}#keypoint scores": (ours, theirs)} if self.shape[1] == 3 else {}

    @property
    def _holder(self) -> str:
        names = self.preprocessing.outputs
        return names.get("keypoints") or names["boxes"]

    def label_fields(self, row: Array, found: Objects) -> dict[str, Any]:
        """The keypoints that it is sure of are visible, and so is always its best."""
        points = row[6:].reshape(-1, 3).copy()
        points[:, 2] = points[:, 2] >= min(VISIBLE, points[:, 2].max())
        return {"keypoints": points.tolist(), "area": _area(row[:4].tolist())}

    def tally(self, answer: Answer, label: Any) -> Any:
        """The image's matches by their keypoints, and by their boxes."""
        from trtforge.tasks.detection.precision import coco_sigmas, match_keypoints

        count, is_yolo = self.shape[0], self.metadata.has_yolo_labels
        is_person = self.shape == (PERSON, 3)
        usual = coco_sigmas() if is_person else [1 / count] * count
        # COCO leaves out an object that has no visible keypoint. Ultralytics counts it as missed.
        missed = {"keypoints": [FAR_AWAY] * count} if is_yolo else {}
        true = [e if any(p[2] for p in e["keypoints"]) else e | missed for e in label]
        most = self.most_scored(label, MOST_IN_COCO)
        matches = match_keypoints(answer.scored, true, most, self.metadata.sigmas or usual)
        boxes = {} if self.metadata.is_top_down else super().tally(answer, label)
        return {"pose_map": matches} | boxes

    def draw_entry(
        self, image: Image.Image, entry: Entry, scale: float, ink: Ink, caption: str, width: int
    ) -> None:
        """Its box, and the keypoints that it is sure of."""
        super().draw_entry(image, entry, scale, ink, caption, max(1, width // 2))
        draw_keypoints(image, np.multiply(entry["keypoints"], [scale, scale, 1]), ink, width)

    def has_changed(self, before: Array, expected: Objects, after: Array, actual: Objects) -> bool:
        """Whether a keypoint has moved, appeared or gone."""
        shifts = abs(after[6:] - before[6:]).reshape(-1, 3)
        side = max(1, *(before[2:4] - before[:2]))
        return bool(shifts[:, :2].max() > LEAST_MOVE * side or shifts[:, 2].max() > VISIBLE / 2)


def _area(box: Sequence[float]) -> float:
    return AREA_OF_BOX * (box[2] - box[0]) * (box[3] - box[1])
