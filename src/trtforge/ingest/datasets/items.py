"""Data that a task reads itself: its items in groups, each as the windows that the model gets."""

import functools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import is_yolo_dataset
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample
from trtforge.core.tensors import Arrays
from trtforge.ingest.datasets import audio, generated, images, text
from trtforge.ingest.datasets.image_sides import fit_sides
from trtforge.ingest.datasets.kinds import GENERATED, kind_of
from trtforge.ingest.datasets.reader import Context, Reader, Sizes, spooled
from trtforge.ingest.datasets.splits import split_items
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.tasks import task_class
from trtforge.tasks.data import TaskData
from trtforge.tasks.item import NO_ANSWER, Item, Note, Window
from trtforge.tasks.modalities.image_files import SUFFIXES
from trtforge.tasks.modalities.texts import NoRoomError
from trtforge.tasks.readers.folders import files_in, printable
from trtforge.tasks.task import Task


def holds_items(data: str, task: type[Task]) -> bool:
    """Whether the task reads this data. Arrays have no image or text for an answer to refer to."""
    kind = kind_of(data, any_file=True) if task.takes else None
    is_json_of_texts = kind == "polygraphy" and task.takes == "text"
    return (
        kind in ("images", "text") or is_json_of_texts or (kind, task.takes) == ("photos", "image")
    )


class ItemReader(Reader):
    """Reads the items that a task gives, and encodes each as samples."""

    def __init__(
        self, data: str, part: str, count: int, context: Context, like: Reader | None = None
    ) -> None:
        """`count` is for generated data. Calibration data is read `like` the evaluation data."""
        self._context, (preprocessing, folder) = context, _preprocessing(context)
        if like and like.preprocessing:
            preprocessing = like.preprocessing.model_copy(deep=True, update={"outputs": {}})
        self._task: Task = task_class(context.task)(preprocessing, folder)
        labels, wanted = context.settings.labels, context.settings.sampling.evaluation_samples
        source = TaskData(
            path=Path(data).expanduser(),
            labels=None if like or labels in (None, "none") else Path(labels or "").expanduser(),
            labelled=not like and labels != "none",
            note=context.note,
            unused=lambda what, names: context.unused(what, names, data),
            images=functools.partial(self._images, data, part, count),
            run=self._run,
            guess_preprocess=functools.partial(images.guess_preprocess, preprocessing, context),
            most=wanted and wanted + context.settings.sampling.calibration_samples,
        )
        self._items, groups = spooled(self._task.read(source), data), defaultdict(list)
        self._task.record_findings()
        for number, item in enumerate(self._items):
            groups[item.group or number].append(number)
            if (item.label is None) != ((first := self._items[0]).label is None):
                lacking = item if item.label is None else first
                raise TrtforgeError(
                    f"{lacking.place or lacking.name} has no label, and others have.",
                    "Add one, or set `labels: none`.",
                )
        self._groups, self.raw = list(groups.values()), lambda number: self._items[number].value
        self.has_own_sizes = True
        self.count, self.batch_axes = len(groups), dict.fromkeys(context.inputs, 0)
        self.preprocessing, self.classes, self.notes = (
            preprocessing,
            [[name] for name in preprocessing.classes],
            [],
        )

    def samples(self, index: int, sizes: Sizes, at: str | None) -> list[Sample]:
        """A group's windows. With no `at`, items have their own sizes, the smallest first."""
        found = []
        for number in self._groups[index]:
            item = self._items[number]
            name, place = printable(item.name), printable(item.place)
            # At a size that is not its own, an item is cut and padded on purpose.
            is_own = at is None or not self._task.preprocessing.varies
            note = functools.partial(self._tally, number) if is_own else lambda _: None
            try:
                windows = self._encode(item.value, at, note)
            except TrtforgeError as error:
                raise error.about(place) if place else error from error.__cause__
            own = {"id": name if item.id is None else item.id, "group": item.group}
            labels = [item.label, *[None] * (len(windows) - 1)]  # One may be as large as an image.
            found.append(
                [
                    Sample(w.arrays, name, label, number, place, about=w.about, **own)
                    for w, label in zip(windows, labels, strict=False)
                ]
            )
        return [window for item in sorted(found, key=lambda w: shape_of(w[0])) for window in item]

    def items(self, index: int) -> int:
        """The size of a group."""
        return len(self._groups[index])

    def _encode(self, value: Any, at: str | None, note: Note) -> list[Window]:
        try:
            return self._at(at).encode(value, note)
        except NoRoomError:
            if at != "min":
                raise
        # No text is this short, but the engine takes the size, and so must be right at it.
        first, size = self._task.encode(value, note)[0], self._task.preprocessing.sizes[0].min
        return [Window({name: each[:, :size] for name, each in first.arrays.items()}, NO_ANSWER)]

    @functools.cached_property
    def _at(self) -> Callable[[str | None], Task]:
        return functools.cache(self._pinned)

    def _pinned(self, at: str | None) -> Task:
        """The task with every item at the `min`, `opt` or `max` size."""
        task = self._task
        if not (at and task.preprocessing.varies):
            return task
        record = task.preprocessing.pinned(at)
        if at == "min" and task.pads_images and record.image:
            # So small a tile is often flat, and a flat output cannot be judged.
            record.image = record.image.model_copy(update={"resize": "stretch"})
        return type(task)(record, task.folder)

    def _tally(self, number: int, said: str) -> None:
        self._context.tally(said, (id(self), number))

    def _run(self, value: Any) -> Arrays:
        return self._context.run(self._task.encode(value, lambda _: None)[0].arrays)

    def _images(self, data: str, part: str, count: int) -> list[Item]:
        if data in GENERATED:
            crops = map(generated.crops(part, self._context), range(count))
            return [Item(image, name) for image, name, *_ in crops]
        if is_yolo_dataset(data):
            return split_items(data, part, self._context)
        folder = Path(data).expanduser()
        names = files_in(folder, SUFFIXES, "images", self._context.note)
        if (labels := self._context.settings.labels) not in (None, "none"):
            masks = Path(labels or "").expanduser().resolve()  # They may lie among the images.
            if masks != folder.resolve():
                names = [n for n in names if not (folder.resolve() / n).is_relative_to(masks)]
        return [Item(folder / name, name) for name in names]


def shape_of(sample: Sample) -> list[tuple[int, ...]]:
    """What samples must share to be in one batch."""
    return [array.shape for array in sample.arrays.values()]


def _preprocessing(context: Context) -> tuple[Preprocessing, Path]:
    takes, folder = task_class(context.task).takes, context.export / PROCESSOR
    if takes == "image":
        preprocessing = images.image_preprocessing(context)
    elif takes == "text":
        preprocessing, folder = text.text_preprocessing(context)
    else:
        preprocessing = audio.audio_preprocessing(context)
    preprocessing.task, preprocessing.classes = (
        context.task,
        [names[0] for names in context.classes],
    )
    preprocessing.postprocess, preprocessing.metadata = (
        context.info.postprocess | context.settings.postprocess,
        dict(context.info.metadata),
    )
    if task_class(context.task).pads_images:
        fit_sides(preprocessing, context)
    return preprocessing, folder
