"""A detector's objects, found on the GPU: boxes, boxes with keypoints, and rotated boxes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from trtforge.core.tensors import Array, Arrays
from trtforge.runtime.gpu import cuda
from trtforge.tasks.detection import layouts
from trtforge.tasks.detection.decoding import MOST_CANDIDATES
from trtforge.tasks.gpu.base import GpuPostprocessor, Pending

# These follow boxes.cu.
NONE, SIGMOID, SOFTMAX = range(3)
KEEP_ALL, GREEDY, ROTATED = range(3)
FORMATS = ("xyxy", "yxyx", "xywh", "cxcywh")
SORTING_THREADS, CHUNK = 512, 128
TOLERANCE = 1e-4
"""In pixels and in scores. Only an exponential's last bits differ from NumPy's."""


class ClassNames(dict[float, str]):
    """The name for each class number that has been seen. Looking one up runs no Python."""

    def __init__(self, name: Callable[[int], str]) -> None:
        self._name = name

    def __missing__(self, number: float) -> str:
        return self.setdefault(number, self._name(int(number)))


class BoxPostprocessor(GpuPostprocessor):
    """The threshold, the sort and NMS, for every layout. A subclass adds to each box's row."""

    sources: ClassVar[tuple[str, ...]] = ("boxes",)

    def __init__(self, task: Any, stream: cuda.Stream, device: int) -> None:
        super().__init__(task, stream, device)
        self._names, self._usual = ClassNames(task.class_name), task.min_score

    @property
    def row_width(self) -> int:
        """How many values a row has, of which the first two are its score and its class."""
        return 6

    def threshold(self, min_score: float | None) -> float:
        """As `GpuPostprocessor` says."""
        return max(self._usual if min_score is None else min_score, self.task.metadata.least_score)

    def queue(self, outputs: Arrays) -> None:
        """As `GpuPostprocessor` says."""
        options, metadata, workspace = self.task.options, self.task.metadata, self.workspace
        fields = self._candidates(outputs)
        candidates, suppression = fields["scores"].shape[1], KEEP_ALL
        each_class = options.layout == "queries" and not metadata.no_object
        listed = max(1, candidates * fields["classes"] if each_class else candidates)
        self.most = most_candidates = min(listed, MOST_CANDIDATES)
        if each_class:
            self.most = min(self.most, metadata.most_boxes or min(candidates, layouts.MOST_BOXES))
        if options.layout in layouts.SUPPRESSED:
            self.most = min(self.most, metadata.most_boxes or layouts.MOST_BOXES)
            suppression = GREEDY if self.task.suppresses_greedily else ROTATED
        capacity = 1 << (listed - 1).bit_length()
        rows, self.rows = workspace.buffer("rows", "f8", (self.batch, self.most, self.row_width))
        bytes_for_an_image = {
            "keys": 8 * capacity,
            "best": 4 * candidates,
            "kept": workspace.struct("Box").itemsize * self.most,
            "gaussians": workspace.struct("Gaussian").itemsize * most_candidates
            if suppression == ROTATED
            else 0,
        }
        job = workspace.job(
            "BoxJob",
            **fields,
            **{
                n: workspace.scratch(n, self.batch * size) for n, size in bytes_for_an_image.items()
            },
            each_class=each_class,
            format=FORMATS.index(options.box_format or "xyxy"),
            in_fractions=options.box_units == "fractions",
            suppression=suppression,
            any_class=metadata.suppresses_any_class,
            max_iou=layouts.MAX_IOU if options.max_iou is None else options.max_iou,
            most_candidates=most_candidates,
            most_boxes=self.most,
            capacity=capacity,
            row_width=self.row_width,
            rows=rows,
        )
        self.launch("score_candidates", candidates, job, block=CHUNK)
        self.launch("sort_candidates", SORTING_THREADS, job, block=SORTING_THREADS)
        if suppression == ROTATED:
            self.launch("fit_gaussians", most_candidates, job, block=CHUNK)
            self.launch("suppress_rotated", most_candidates, job, block=CHUNK)
        self.launch("keep_boxes", CHUNK, job, block=CHUNK)
        self.queue_rows(job, outputs)
        workspace.stream.copy(self.rows.ctypes.data, rows, self.rows.nbytes)

    def queue_rows(self, job: int, outputs: Arrays) -> None:
        """Queue the kernels that write the kept boxes' rows. `job` is their `struct BoxJob`."""
        self.launch("write_boxes", self.most, job)

    def answers(self, images: Array) -> list[Pending] | None:
        """As `GpuPostprocessor` says."""
        counts = enumerate(images["kept"].tolist())
        return [partial(self.entries, self.rows[at, :count].copy()) for at, count in counts]

    def entries(self, rows: Array) -> list[dict[str, Any]]:
        """One image's answer, from its rows."""
        return [
            {"label": label, "score": score, "box": box}
            for label, score, box in self.columns(rows, rows[:, 2:6])
        ]

    def columns(self, rows: Array, *parts: Array) -> Iterator[tuple[Any, ...]]:
        """Each row's label and score, and its line of each part as lists."""
        labels = map(self._names.__getitem__, rows[:, 1].tolist())
        return zip(labels, rows[:, 0].tolist(), *(part.tolist() for part in parts), strict=True)

    @classmethod
    def agree(cls, ours: Any, theirs: Any) -> bool:
        """Objects whose scores differ in their last bits may change places."""
        left = list(theirs)
        for entry in ours:
            if (at := next((n for n, e in enumerate(left) if cls.is_same(entry, e)), -1)) < 0:
                return False
            del left[at]
        return not left

    @classmethod
    def is_same(cls, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
        """Whether two entries are one object."""
        if ours.keys() != theirs.keys() or ours["label"] != theirs["label"]:
            return False
        numbers = (key for key in ours if key not in ("label", "mask"))
        return all(np.allclose(ours[key], theirs[key], 0, TOLERANCE) for key in numbers)

    def _candidates(self, outputs: Arrays) -> dict[str, Any]:
        """The fields of `struct BoxJob` that say where they are, as `layouts.candidates` does."""
        layout, metadata, batch = self.task.options.layout, self.task.metadata, self.batch
        found: dict[str, Any] = dict.fromkeys(("objectness", "labels", "count", "extras"))
        activation, head = SIGMOID if metadata.logits else NONE, outputs["boxes"]
        if layout in layouts.YOLO:
            head = head.reshape(batch, *head.shape[-2:])
            head = head.swapaxes(1, 2) if metadata.transposed else head
            start = 5 if layout == "yolov5" else 4
            stop = 5 if layout == "rows" else start + metadata.count
            boxes, scores = head[..., :4], head[..., start:stop]
            found["objectness"] = head[..., 4] if layout == "yolov5" else None
            found["labels"] = head[..., 5] if layout == "rows" else None
            found["extras"] = head[..., 6 if layout == "rows" else stop :]
        else:
            boxes = head.reshape(batch, -1, 4)
            scores = outputs["scores"].reshape(batch, boxes.shape[1], -1)
            for field, role in (("labels", "labels"), ("count", "count"), ("extras", "keypoints")):
                if role in outputs:
                    found[field] = outputs[role].reshape(
                        batch, 1 if role == "count" else boxes.shape[1], -1
                    )
        classes = scores.shape[2]
        if layout == "queries":
            classes, activation = (
                metadata.count or classes,
                SOFTMAX if metadata.no_object else SIGMOID,
            )
            activation = NONE if self.task.options.scores == "probabilities" else activation
        return found | {
            "boxes": boxes,
            "scores": scores,
            "classes": classes,
            "activation": activation,
        }


class PosePostprocessor(BoxPostprocessor):
    """Each box with its keypoints."""

    @property
    def row_width(self) -> int:
        """As `BoxPostprocessor` says."""
        return 6 + 3 * self.task.shape[0]

    def queue_rows(self, job: int, outputs: Arrays) -> None:
        """As `BoxPostprocessor` says."""
        super().queue_rows(job, outputs)
        (count, values), are_logits = self.task.shape, self.task.metadata.keypoint_logits
        self.launch("write_keypoints", self.most * count, job, values, int(are_logits))

    def entries(self, rows: Array) -> list[dict[str, Any]]:
        """As `BoxPostprocessor` says."""
        points = rows[:, 6:].reshape(len(rows), self.task.shape[0], 3)
        return [
            {"label": label, "score": score, "box": box, "keypoints": own}
            for label, score, box, own in self.columns(rows, rows[:, 2:6], points)
        ]


class OrientedPostprocessor(BoxPostprocessor):
    """Rotated boxes, by their four corners."""

    @property
    def row_width(self) -> int:
        """As `BoxPostprocessor` says."""
        return 10

    def queue_rows(self, job: int, outputs: Arrays) -> None:
        """As `BoxPostprocessor` says."""
        settings = self.task.preprocessing.image
        stretches = not settings or settings.resize == "stretch"
        self.launch("write_rotated", self.most, job, int(stretches))

    def entries(self, rows: Array) -> list[dict[str, Any]]:
        """As `BoxPostprocessor` says."""
        return [
            {"label": label, "score": score, "corners": corners}
            for label, score, corners in self.columns(rows, rows[:, 2:].reshape(len(rows), 4, 2))
        ]
