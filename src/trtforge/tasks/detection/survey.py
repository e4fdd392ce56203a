"""What a detector's outputs hold over all images, and how well a reading of them fits."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import ImageChops

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.activation import are_in_unit_range
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection import layouts
from trtforge.tasks.detection.labels import Coco, Yolo
from trtforge.tasks.detection.pairs import SURE
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.image_files import image_size, open_image
from trtforge.tasks.modalities.images import ImageEncoder
from trtforge.tasks.skill import stacked

KEPT = 32
"""The outputs of so many images with boxes stay in memory, to try readings on."""
BEST_BOXES = 5
SHIFTED_IMAGES, SHIFT = 8, 1 / 8  # So many images are moved sideways, by this share of their width.
BACKGROUND = 0.05  # Most candidates of a trained head lie on no object, and score less.


class Survey:
    """Runs the model on the images once."""

    def __init__(self, task: BoxTask, data: TaskData, items: Sequence[Item]) -> None:
        self._data = data
        self.kept: list[tuple[Item, Arrays]] = []
        self.could_be_rows = task.options.layout in layouts.YOLO
        """Whether a head's sixth value is always a whole number, and only parts follow it."""
        self._outside: Array = np.zeros(1, bool)
        for item in data.surveyed(items):
            outputs = data.run(item.value)
            self._add(task, outputs)
            if len(self.kept) < KEPT and task.output("boxes", outputs).any():
                self.kept.append((item, outputs))
            # Logits show at once, but only all images show that scores are probabilities.
            is_known = task.options.scores or self._outside.all()
            if len(self.kept) == KEPT and is_known and not self.could_be_rows:
                break

    def has_logits(self, reading: BoxTask) -> bool:
        """Whether any of its scores, in any image, lies outside 0 to 1."""
        layout = reading.options.layout
        if layout not in layouts.YOLO:
            return bool(self._outside.any())
        count = 1 if layout == "rows" else reading.metadata.count + (layout == "yolov5")
        return bool(self._outside[4 : 4 + count].any())

    def best_boxes(self, reading: BoxTask) -> Array:
        """Each image's likeliest boxes as the model gives them, without any padding."""
        found = (_best_boxes(reading, outputs, BEST_BOXES) for _, outputs in self.kept)
        return np.concatenate([np.zeros((0, 4)), *found])

    def is_plausible(self, reading: BoxTask) -> bool:
        """Whether it is sure of some candidates, and finds nothing in most."""
        best = [layouts.candidates(reading, each).probabilities.max(1) for _, each in self.kept]
        scores = np.concatenate([np.zeros(1), *best])
        return bool(scores.max() >= SURE and np.median(scores) < BACKGROUND)

    def last_logit_leads(self, reading: BoxTask) -> bool:
        """Whether most queries prefer their last logit, as they do if it means no object."""
        scores = [reading.output("scores", outputs) for _, outputs in self.kept]
        leads = [each.argmax(-1).ravel() == each.shape[-1] - 1 for each in scores]
        return bool(leads and scores[0].shape[-1] > 2 and np.concatenate(leads).mean() > 0.8)

    def score(self, reading: BoxTask, labels: Coco | Yolo | None) -> float:
        """Its `map50` on the kept images. It is 0 if there are no labels that suit it."""
        if labels is None or not self.kept:
            return 0
        quiet, outputs = copy.copy(labels), {item.name: found for item, found in self.kept}
        quiet.data = replace(self._data, note=lambda _: None)
        own = type(reading)(reading.preprocessing.model_copy(deep=True), reading.folder)
        own.options, own.metadata = reading.options, reading.metadata
        images, matches = ImageEncoder(own.preprocessing, own.folder), []
        with suppress(TrtforgeError):  # A fault in the labels is named when they are read for good.
            for item in quiet.label([item for item, _ in self.kept], own):
                frame = images.frame(image_size(item.value), lambda _: None)
                finite = {name: np.nan_to_num(each) for name, each in outputs[item.name].items()}
                matches.append(own.tally_outputs([finite], [frame], item.label))
        return float(own.skill(stacked(matches)) or 0) if matches else 0

    def followers(self, reading: BoxTask) -> tuple[int, int]:
        """How many boxes follow a sideways shift of their image if x comes first, and if y does.

        A box must leave its place for one that was free, or a row of boxes would seem to move.
        """
        images, counts = ImageEncoder(reading.preprocessing, reading.folder), np.zeros(2, int)
        for item, outputs in self.kept[:SHIFTED_IMAGES]:
            image = open_image(item.value)
            shifted = ImageChops.offset(image, shift := round(SHIFT * image.width), 0)
            if shifted.tobytes() == image.tobytes():
                continue
            frame = images.frame(image.size, lambda _: None)
            step = shift * frame.size[0] / image.width
            step /= frame.input[0] if reading.options.box_units == "fractions" else 1
            best = _best_boxes(reading, outputs, BEST_BOXES)
            before, after = (
                _best_boxes(reading, each, 4 * BEST_BOXES)
                for each in (outputs, self._data.run(shifted))
            )
            left = best[~_is_among(best, after, step / 2)]
            for order, move in enumerate(([step, 0, step, 0], [0, step, 0, step])):
                came, was = (_is_among(left + move, each, step / 2) for each in (after, before))
                counts[order] += np.sum(came & ~was)
        return counts[0], counts[1]

    def _add(self, task: BoxTask, outputs: Arrays) -> None:
        if task.options.layout not in layouts.YOLO:
            scores = task.output("scores", outputs).ravel()
            if "count" in task.preprocessing.outputs:  # What follows is padding, of any value.
                scores = scores[: int(task.output("count", outputs).item())]
            if task.options.layout == "lists":
                scores = scores[scores != -1]
            self._outside |= not are_in_unit_range(scores)
            return
        whole = task.output("boxes", outputs)
        head: Array = whole.reshape(whole.shape[-2:])
        self.could_be_rows &= head.shape[-1] == 6 + task.metadata.extra and np.array_equal(
            head[:, 5], np.rint(head[:, 5])
        )
        # Rows may be fewer than six, and so look like a head that has a column for each candidate.
        columns = head if task.metadata.transposed and not self.could_be_rows else head.T
        outside = np.array([not are_in_unit_range(column) for column in columns])
        self._outside = outside | (self._outside if self._outside.shape == outside.shape else False)


def _is_among(boxes: Array, others: Array, distance: float) -> Array:
    return abs(boxes[:, None] - others).max(2).min(1, initial=np.inf) < distance


def _best_boxes(reading: BoxTask, outputs: Arrays, count: int) -> Array:
    boxes, scores, *_ = layouts.candidates(reading, outputs)
    boxes = boxes[np.argsort(-scores.max(1, initial=0))[:count]]
    return boxes[np.ptp(boxes, axis=1) > 0]
