"""Objects in an image, as boxes with a class and a score, judged by COCO's mean precision."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.detection import layouts
from trtforge.tasks.detection.differences import box_changes, draw_changes
from trtforge.tasks.detection.pairs import SURE, Pairs
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.drawing import SIDE, Difference, boxed
from trtforge.tasks.modalities.image_files import open_image
from trtforge.tasks.modalities.images import Frame, ImageEncoder
from trtforge.tasks.task import Answer, Scale, Used

MOST_DRAWN = 15


class Detection(BoxTask):
    """An answer is an array with a row for each box: four corners, the score, and the class."""

    takes = "image"
    resizes_whole_image = True
    extra, libraries = "detection", ("faster-coco-eval", "scipy")
    heads = {"ForObjectDetection": ["logits", "pred_boxes"]}
    has_label_files, values_beside_classes = True, (0, 1, 4, 5)
    scales = {"map": Scale(0.01), "map50": Scale(0.01)}
    slack = 5
    decides = "the boxes"
    has_scored_entries = True
    likely_settings = (
        "classes", "postprocess.layout", "postprocess.box_format", "postprocess.box_units",
    )  # fmt: skip

    @property
    def min_score(self) -> float:
        """The score from which boxes are served, unless a call names another."""
        known = (self.options.min_score, self.metadata.min_score, layouts.MIN_SCORE)
        return next(score for score in known if score is not None)

    @cached_property
    def images(self) -> ImageEncoder:
        """The encoder."""
        return ImageEncoder(self.preprocessing, self.folder)

    def encode(self, item: Any, note: Note) -> list[Window]:
        """An image."""
        return [self.images.window(open_image(item, note), note)]

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Every box that mean precision counts, in the image's own pixels, the best first."""
        return self._boxes(outputs[0], abouts[0], min(layouts.MIN_SCORE, self.min_score))

    def plain(self, answer: Answer) -> Any:
        """A dict for each box that is served."""
        return self._entries(answer[answer[:, 4] >= self.min_score])

    def answers(self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any]) -> list[Any]:
        """Boxes that are not served are dropped before suppression, which is then quick."""
        return self.answers_from(outputs, abouts, None)

    def answers_from(
        self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any], min_score: float | None
    ) -> list[Any]:
        """A call's `min_score` may also lie below the bundle's own."""
        least = self.min_score if min_score is None else min_score
        return [
            self._entries(self._boxes(own[0], about[0], least))
            for own, about in zip(outputs, abouts, strict=True)
        ]

    def draw(self, image: Image.Image, answer: Any) -> Image.Image:
        """Each box with its label and its score, the best on top."""
        return boxed(
            image,
            (
                (
                    np.array(e["box"]),
                    self.class_number(e["label"]),
                    f"{e['label']} {e['score']:.2f}",
                )
                for e in reversed(answer)
            ),
        )

    def read(self, data: TaskData) -> Iterator[Item]:
        """Images, with a COCO file or a folder of YOLO files."""
        from trtforge.tasks.detection.labels import find_labels
        from trtforge.tasks.detection.readings import settle

        if (beside := self.metadata.beside_boxes) == "angles":
            raise TrtforgeError(
                "the model's boxes are rotated, and the task detection would serve them upright.",
                "Set `task: other` to get the model's own outputs.",
            )
        if beside:
            data.note(
                f"An answer holds the boxes and not their {beside}. `task: other` gives both."
            )
        items = data.images()
        labels = find_labels(data) if data.labelled else None
        settle(self, data, items, labels)
        if self.metadata.min_score is None:
            self.metadata.min_score = SURE
        return labels.label(items, self) if labels else iter(items)

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The candidates that either is sure of, and the reference's best."""
        return Pairs(self, actual, expected).used()

    def unread(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The keypoints or mask coefficients of those."""
        is_yolo = self.options.layout in layouts.YOLO
        return Pairs(self, actual, expected).unread() if is_yolo else {}

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """Each candidate's, before suppression."""
        actual, expected, about = windows[0]
        return Pairs(self, actual, expected).decisions(Frame(*about).input)

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """The reference's sure boxes are true. Its others may be found or not, like a crowd.

        A model that is rarely sure has its bar lowered, to give an image one box on average.
        """
        best = [answer[:MOST_DRAWN, 4].copy() for answer in answers()]
        scores = np.sort(np.concatenate(best))[::-1][: len(best)]
        bar = SURE if 4 * np.sum(scores >= SURE) >= len(best) else scores.min(initial=SURE)
        for answer in answers():
            near = answer[answer[:, 4] >= bar / 2]
            yield np.column_stack([near[:, :4], near[:, 5], near[:, 4] < bar])

    def tally(self, answer: Answer, label: Any) -> Any:
        """The image's matches, class by class."""
        from trtforge.tasks.detection.precision import match

        if isinstance(label, list):
            label = [[*each["box"], each["class"], each["crowd"]] for each in label]
        return match(answer, np.reshape(label, (-1, 6)))

    def score(self, tallies: Any) -> dict[str, float]:
        """Over the classes that the labels hold."""
        from trtforge.tasks.detection.precision import mean_precision

        return mean_precision(tallies)

    def skill(self, tallies: Any) -> float | None:
        """By `map50`, since even loose boxes show that the outputs are read rightly."""
        return self.score(tallies).get("map50")

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> Image.Image:
        """The image, with the boxes that the model is sure of, or else its best."""
        frame, rows = Frame(*windows[0].about), answers[0][:MOST_DRAWN]
        image = self.images.seen(windows[0].arrays, frame, SIDE)
        rows = rows[rows[:, 4] >= min(SURE, rows[:, 4].max(initial=0))][::-1]
        scale = image.width / frame.image[0]
        return boxed(
            image,
            ((r[:4] * scale, int(r[5]), f"{self.class_name(int(r[5]))} {r[4]:.2f}") for r in rows),
        )

    def show_difference(self, expected: Answer, actual: Answer, window: Window) -> Difference:
        """The image, with the boxes that were lost, added, moved or relabelled."""
        frame = Frame(*window.about)
        image = self.images.seen(window.arrays, frame, SIDE)
        scale = image.width / frame.image[0]
        return draw_changes(image, box_changes(expected, actual), scale, self.class_name)

    def _boxes(self, outputs: Arrays, about: Any, min_score: float) -> Answer:
        frame = Frame(*about)
        rows = layouts.detections(self, outputs, frame.input, min_score)
        rows[:, :4] = frame.in_image(rows[:, :4])
        return rows

    def _entries(self, rows: Answer) -> list[dict[str, Any]]:
        return [
            {"label": self.class_name(int(number)), "score": score, "box": box}
            for *box, score, number in rows.tolist()
        ]
