"""Objects in an image, as boxes with a class and a score, judged by COCO's mean precision."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.detection import layouts
from trtforge.tasks.detection.decoding import Objects, UncutFrame, select, suppress
from trtforge.tasks.detection.differences import box_changes, draw_changes
from trtforge.tasks.detection.pairs import SURE, Pairs
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.drawing import SIDE, Difference, colour, draw_box
from trtforge.tasks.modalities.image_files import open_image
from trtforge.tasks.modalities.images import Frame, ImageEncoder
from trtforge.tasks.task import Answer, Scale, Used

if TYPE_CHECKING:
    from trtforge.tasks.detection.labels import Coco, Yolo

Entry = Mapping[str, Any]
Ink = str | tuple[int, ...]
MOST_DRAWN = 15
TASKS_OF_PARTS = {
    "masks": "instance-segmentation", "keypoints": "pose", "angles": "oriented-detection",
}  # fmt: skip


class Detection(BoxTask):
    """An answer is `Objects`. A task whose objects have masks or keypoints too is a subclass."""

    takes = "image"
    resizes_whole_image = True
    extra, libraries = "detection", ("faster-coco-eval", "scipy")
    heads: ClassVar[Mapping[str, Sequence[str]]] = {"ForObjectDetection": ["logits", "pred_boxes"]}
    has_label_files = True
    values_beside_classes: ClassVar[Sequence[int]] = (0, 1, 4, 5)
    scales = {"map": Scale(0.01), "map50": Scale(0.01)}
    slack = 5
    decides = "the boxes"
    has_scored_entries = True
    likely_settings: ClassVar[Sequence[str]] = (
        "classes", "postprocess.layout", "postprocess.box_format", "postprocess.box_units",
    )  # fmt: skip

    @property
    def least_score(self) -> float:
        """As `Task` says."""
        return self.metadata.least_score

    @property
    def min_score(self) -> float:
        """The score from which boxes are served, unless a call names another."""
        known = (self.options.min_score, self.metadata.min_score, layouts.MIN_SCORE)
        return next(score for score in known if score is not None)

    @cached_property
    def images(self) -> ImageEncoder:
        """The encoder."""
        return ImageEncoder(self.preprocessing, self.folder)

    # Serving.

    def encode(self, item: Any, note: Note) -> list[Window]:
        """An image."""
        return [self.images.window(open_image(item, note), note)]

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Every object that mean precision counts, the best first."""
        least = min(layouts.MIN_SCORE, self.min_score)
        found, known = self.objects(outputs[0], abouts[0], least), self.metadata
        is_uncut = known.scores_uncut_boxes and known.has_yolo_labels
        if not (known.scores_every_class or is_uncut):
            return found
        frame = UncutFrame(*found.frame) if is_uncut else found.frame
        rows = select(self, outputs[0], frame.input, least, known.scores_every_class)
        return found._replace(scored=self.in_image(suppress(self, rows), frame))

    def objects(self, outputs: Arrays, about: Any, min_score: float) -> Objects:
        """The objects in one image's outputs that score at least `min_score`."""
        frame = Frame(*about)
        kept = suppress(self, select(self, outputs, frame.input, min_score))
        rows = self.in_image(kept, frame)
        return Objects(rows, rows, frame)

    def in_image(self, rows: Array, frame: Frame) -> Array:
        """Rows in the input's pixels, as rows in the image's."""
        return np.hstack([frame.in_image(rows[:, :4]), rows[:, 4:]])

    def entries(self, rows: Array, found: Objects) -> list[dict[str, Any]]:
        """What a caller gets of some of the rows that were found."""
        return [
            {"label": self.class_name(int(number)), "score": score, "box": box}
            for *box, score, number in rows[:, :6].tolist()
        ]

    def plain(self, answer: Answer) -> Any:
        """A dict for each object that is served."""
        return self.entries(answer.rows[answer.rows[:, 4] >= self.min_score], answer)

    def answers(self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any]) -> list[Any]:
        """Boxes that are not served are dropped before suppression, which is then quick."""
        return self.answers_from(outputs, abouts, None)

    def answers_from(
        self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any], min_score: float | None
    ) -> list[Any]:
        """A call's `min_score` may also lie below the bundle's own."""
        least = self.min_score if min_score is None else min_score
        pairs = zip(outputs, abouts, strict=True)
        found = (self.objects(own[0], about[0], least) for own, about in pairs)
        return [self.entries(each.rows, each) for each in found]

    def gpu_postprocessor(self) -> Any:
        """As `Task` says."""
        from trtforge.tasks.gpu.boxes import BoxPostprocessor

        return BoxPostprocessor

    # Reading.

    def read(self, data: TaskData) -> Iterator[Item]:
        """Images, with a COCO file, a folder of YOLO files, or a YOLO data set's own labels."""
        from trtforge.tasks.detection.labels import Yolo, find_labels

        self._check_part(data)
        items = data.images()
        labels = find_labels(data) if data.labelled else None
        self.metadata.has_yolo_labels |= isinstance(labels, Yolo)
        self.settle(data, items, labels)
        if self.metadata.min_score is None:
            self.metadata.min_score = SURE
        return labels.label(items, self) if labels else iter(items)

    def settle(self, data: TaskData, items: Sequence[Item], labels: "Coco | Yolo | None") -> None:
        """Decide how the outputs are read."""
        from trtforge.tasks.detection.readings import settle

        settle(self, data, items, labels)
        if self.part and self.options.layout in layouts.YOLO:
            outputs = data.run(items[0].value)
            if (left := layouts.candidates(self, outputs).extras.shape[1]) != self.metadata.extra:
                raise self.misfit(
                    f"its head has {left} values after each box's scores, where its {self.part} "
                    f"take {self.metadata.extra}",
                    outputs,
                )

    def _check_part(self, data: TaskData) -> None:
        """Compare the task with what the model's source says that it gives."""
        beside = self.metadata.beside_boxes
        is_stated = beside or self.metadata.objectness is not None
        if beside == self.part or not is_stated:
            return
        own = TASKS_OF_PARTS.get(beside or "", "detection")
        if self.part or beside == "angles":
            gives = {"angles": "rotated boxes", None: "only boxes"}.get(beside, beside)
            raise TrtforgeError(
                f"the model gives {gives}, which the task {self.preprocessing.task} cannot serve.",
                f"Remove `task`, or set `task: {own}`.",
            )
        data.note(f"An answer holds the boxes and not their {beside}. `task: {own}` gives both.")

    # Validation.

    def pairs(self, actual: Arrays, expected: Arrays) -> Pairs:
        """An engine's candidates beside the reference's."""
        return Pairs(self, actual, expected)

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The candidates that either is sure of, and the reference's best."""
        return self.pairs(actual, expected).used()

    def unread(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The further values that a YOLO head has for those, which this task does not serve."""
        if self.part or self.options.layout not in layouts.YOLO:
            return {}
        ours, theirs = self.pairs(actual, expected).extras()
        name = f"{self.preprocessing.outputs['boxes']}#further columns"
        return {name: (ours, theirs)} if theirs.shape[1] else {}

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """Each candidate's, before suppression."""
        actual, expected, about = windows[0]
        return self.pairs(actual, expected).decisions(Frame(*about).input)

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """The reference's sure objects are true. Its others may be found or not, like a crowd.

        A model that is rarely sure has its bar lowered, to give an image one object on average.
        """
        best = [answer.scored[:MOST_DRAWN, 4].copy() for answer in answers()]
        scores = np.sort(np.concatenate(best))[::-1][: len(best)]
        bar = SURE if 4 * np.sum(scores >= SURE) >= len(best) else scores.min(initial=SURE)
        for answer in answers():
            yield [
                {"class": int(row[5]), "box": row[:4].tolist(), "crowd": bool(row[4] < bar)}
                | {"is_answer": True}
                | self.label_fields(row, answer)
                for row in answer.scored[answer.scored[:, 4] >= bar / 2]
            ]

    def label_fields(self, row: Array, found: Objects) -> dict[str, Any]:
        """What the label by which a row is right holds, beyond its class and its box."""
        return {}

    def most_scored(self, label: Sequence[Entry], in_coco: int = 100) -> int:
        """How many of an image's objects of one class count. Only COCO's labels leave any out."""
        counts_all = self.metadata.has_yolo_labels or any("is_answer" in each for each in label)
        return layouts.MOST_BOXES if counts_all else in_coco

    def tally(self, answer: Answer, label: Any) -> Any:
        """The image's matches, by the name of their score and then class by class."""
        from trtforge.tasks.detection.precision import match

        return {"map": match(answer.scored, label, self.most_scored(label))}

    def score(self, tallies: Any) -> dict[str, float]:
        """Over the classes that the labels hold."""
        scores: dict[str, float] = {}
        for name, (mean, at_half) in self._precisions(tallies).items():
            scores |= {name: mean, f"{name}50": at_half}
        return {name: scores[name] for name in self.scales if name in scores}

    def skill(self, tallies: Any) -> float | None:
        """At an overlap of a half, since even loose objects show that they are read rightly."""
        return min((at_half for _, at_half in self._precisions(tallies).values()), default=None)

    def _precisions(self, tallies: Any) -> dict[str, tuple[float, float]]:
        from trtforge.tasks.detection.precision import mean_precision

        found = {name: mean_precision(each[name] for each in tallies) for name in tallies[0]}
        return {name: pair for name, pair in found.items() if pair}

    # Pictures.

    def draw(self, image: Image.Image, answer: Any, scale: float = 1) -> Image.Image:
        """Each object with its label and its score, the best on top."""
        for entry in reversed(answer):
            ink = colour(self.class_number(entry["label"]))
            self.draw_entry(image, entry, scale, ink, f"{entry['label']} {entry['score']:.2f}", 4)
        return image

    def draw_entry(
        self, image: Image.Image, entry: Entry, scale: float, ink: Ink, caption: str, width: int
    ) -> None:
        """Draw one object on its image, which is shown at this scale."""
        draw_box(image, np.multiply(entry["box"], scale), ink, caption, width)

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> Image.Image:
        """The image, with the objects that the model is sure of, or else its best."""
        found, rows = answers[0], answers[0].rows[:MOST_DRAWN]
        image = self.images.seen(windows[0].arrays, found.frame, SIDE)
        rows = rows[rows[:, 4] >= min(SURE, rows[:, 4].max(initial=0))]
        return self.draw(image, self.entries(rows, found), image.width / found.frame.image[0])

    def show_difference(self, expected: Answer, actual: Answer, window: Window) -> Difference:
        """The image, with the objects that were lost, added, moved or relabelled."""
        image = self.images.seen(window.arrays, expected.frame, SIDE)
        scale = image.width / expected.frame.image[0]

        def draw(image: Image.Image, row: Array, is_expected: bool, *style: Any) -> None:
            for entry in self.entries(row[None], expected if is_expected else actual):
                self.draw_entry(image, entry, scale, *style)

        def has_changed(before: Array, after: Array) -> bool:
            return self.has_changed(before, expected, after, actual)

        changes = box_changes(expected.rows, actual.rows, has_changed)
        return draw_changes(image, changes, scale, self.class_name, draw)

    def has_changed(self, before: Array, expected: Objects, after: Array, actual: Objects) -> bool:
        """Whether two rows of one object differ visibly in what they have beside a box."""
        return False
