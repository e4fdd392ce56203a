"""A class for each pixel, judged by the mean overlap of the classes."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field

from trtforge.core.config.fields import AnyCase
from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.activation import ScoreOptions, are_logits
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.drawing import SIDE, Difference, differing_pixels, tinted
from trtforge.tasks.modalities.image_files import (
    SEGMENTED_PIXEL_BYTES,
    image_size,
    open_image,
)
from trtforge.tasks.modalities.images import Frame, ImageEncoder
from trtforge.tasks.modalities.sampling import positions, resampled
from trtforge.tasks.readers.label_images import label_files, one_plane, open_label
from trtforge.tasks.task import Answer, OutputOptions, Scale, Task, TaskMetadata, Used, above_chance

IGNORED = 255
MASK2FORMER_SIDES = (384, 384)
NO_CLASS = 2**16 - 1  # In a stored mask.
MASK_SUFFIXES = {".png", ".tif", ".tiff", ".bmp", ".gif"}
SMALLER = 2  # An axis this many times shorter than the others holds the classes.
TILE = 512  # Scores are resized a square of this many pixels a side at a time, to save memory.


class MaskOptions(OutputOptions, ScoreOptions):
    """How masks and the model's output are read."""

    ignore_label: Annotated[int, Field(ge=0, lt=2**16)] | None = None
    class_axis: Annotated[Literal["first", "last"], AnyCase] | None = None


class MaskMetadata(TaskMetadata):
    """How the model's output holds its classes."""

    count: int = 0
    """The number of classes."""
    channels_last: bool = False
    level: float = 0
    """For a model that gives one plane: class 1 is where the plane is over this."""
    reduce_labels: bool = False
    """Whether 0 in a mask is ignored, and 1 is class 0."""


class Segmentation(Task):
    """An answer is an array with a class for each of the image's pixels."""

    takes = "image"
    resizes_whole_image = True
    heads = dict.fromkeys(
        ("ForSemanticSegmentation", "ForUniversalSegmentation", "ForInstanceSegmentation"),
        ("logits",),
    )
    head_metadata = {"channels_last": False}
    Options, Metadata, has_label_files = MaskOptions, MaskMetadata, True
    options: MaskOptions
    metadata: MaskMetadata
    scales = {"miou": Scale(0.01)}
    slack = 4
    decides = "the pixels"
    likely_settings = (
        "the class numbers in the masks",
        "postprocess.class_axis",
        "postprocess.scores",
    )

    @cached_property
    def images(self) -> ImageEncoder:
        """The encoder."""
        return ImageEncoder(self.preprocessing, self.folder)

    @classmethod
    def exported(cls, result: Any, names: Sequence[str]) -> tuple[Any, ...]:
        """A mask for each query is added up, weighted by its classes' probabilities."""
        if (masks := getattr(result, "masks_queries_logits", None)) is None:
            return (result.logits,)
        if type(result).__name__.startswith("Mask2Former"):  # As its processor does.
            from torch.nn.functional import interpolate

            masks = interpolate(masks, MASK2FORMER_SIDES, mode="bilinear")
        probabilities = result.class_queries_logits.softmax(-1)[..., :-1].transpose(1, 2)
        return ((probabilities @ masks.sigmoid().flatten(2)).unflatten(2, masks.shape[2:]),)

    def encode(self, item: Any, note: Note) -> list[Window]:
        """An image."""
        return [self.images.window(open_image(item, note, SEGMENTED_PIXEL_BYTES), note)]

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The best class at each of the image's own pixels, with the scores resized bilinearly."""
        frame, planes = Frame(*abouts[0]), self._planes(outputs[0])
        across, down = (_positions(frame, axis, planes.shape[2 - axis]) for axis in (0, 1))
        classes = np.empty(frame.image[::-1], np.uint16)
        for top, left in product(range(0, len(down), TILE), range(0, len(across), TILE)):
            rows, columns = slice(top, top + TILE), slice(left, left + TILE)
            classes[rows, columns] = self._classes_at(planes, across[columns], down[rows])
        return classes

    def gpu_postprocessor(self) -> Any:
        """As `Task` says."""
        from trtforge.tasks.gpu.maps import SegmentationPostprocessor

        return SegmentationPostprocessor

    def draw(self, image: Image.Image, answer: Any) -> Image.Image:
        """A colour for each class."""
        return tinted(image, answer)

    def read(self, data: TaskData) -> Iterator[Item]:
        """Images, and a folder with a mask for each."""
        items, ignored = data.images(), self.options.ignore_label
        self._inspect(items, data)
        if not (data.labels and data.labelled):
            yield from items
            return
        masks, values = label_files(items, data, MASK_SUFFIXES, "mask"), set[int]()
        items = [item for item in items if item.name in masks]
        for item in items:
            values.update(np.unique(_open_mask(masks[item.name], item, data)).tolist())
        numbers = self._numbers(values, IGNORED if ignored is None else ignored, data)
        table = np.full(max(numbers) + 1, NO_CLASS, np.uint16)
        table[list(numbers)] = list(numbers.values())
        for item in items:
            mask = _open_mask(file := masks[item.name], item, data)
            if wrong := sorted({*np.unique(mask).tolist()} - {*numbers}):
                raise TrtforgeError(
                    f"{file} holds the value {wrong[0]}, and the model has classes 0 to "
                    f"{self.metadata.count - 1}.",
                    "Save class numbers in it, or name the value as `postprocess.ignore_label`.",
                )
            Image.fromarray(table[mask]).save(packed := io.BytesIO(), "PNG")
            yield Item(**vars(item) | {"label": base64.b64encode(packed.getvalue()).decode()})

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Not the letterbox's bars. Class numbers are judged like any integer output."""
        ours, theirs, frame = self._planes(actual), self._planes(expected), Frame(*about)
        across, down = (_positions(frame, axis, theirs.shape[2 - axis]) for axis in (0, 1))
        inside = np.s_[
            None, :, int(down[0]) : int(down[-1]) + 2, int(across[0]) : int(across[-1]) + 2
        ]
        name = self.preprocessing.outputs["logits"]
        return {name: (ours[inside], theirs[inside])} if is_float(theirs.dtype) else {}

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """The class of each pixel, at the size of the model's output."""
        ((ours, theirs),) = self.used(*windows[0]).values()
        ours, theirs = (planes[0].reshape(planes.shape[1], -1).T for planes in (ours, theirs))
        if theirs.shape[1] > 1:
            return Decisions.of_best(ours, theirs)
        ours, theirs = (plane.ravel() - self.metadata.level for plane in (ours, theirs))
        return Decisions(
            (theirs > 0).astype(int), (ours > 0).astype(int), abs(theirs), theirs, None
        )

    def tally(self, answer: Answer, label: Any) -> Any:
        """For each class, how many pixels have it in both, in either, and in the label."""
        truth, count = self._mask(label), self.metadata.count
        ours, truth = answer[truth != NO_CLASS], truth[truth != NO_CLASS]
        both, found, true = (
            np.bincount(each, minlength=count)[:count]
            for each in (ours[ours == truth], ours, truth)
        )
        return np.array([both, found + true - both, true])

    def score(self, tallies: Any) -> dict[str, float]:
        """Over the classes that are in the labels or in the answers."""
        both, either, _ = tallies.sum(0)
        return {"miou": np.mean(both[either > 0] / either[either > 0])} if either.any() else {}

    def skill(self, tallies: Any) -> float | None:
        """Against a model that gives each class as many pixels, at random."""
        both, either, true = (each[tallies[:, 1].any(0)] for each in tallies.sum(0).astype(float))
        if not true.any():
            return None
        found = either + both - true
        lucky = found * true / true.sum() if np.count_nonzero(true) > 1 else 0
        return above_chance(np.mean(both / either), np.mean(lucky / (found + true - lucky)))

    def written(self, label: Any) -> Any:
        """An array of class numbers, with the ignored value where the mask had it."""
        mask, ignored = self._mask(label).astype(np.int32), self.options.ignore_label
        return np.where(mask == NO_CLASS, IGNORED if ignored is None else ignored, mask)

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> Image.Image:
        """The image, with a colour for each class."""
        image = self.images.seen(windows[0].arrays, Frame(*windows[0].about), SIDE)
        return tinted(image, answers[0])

    def show_difference(self, expected: Answer, actual: Answer, window: Window) -> Difference:
        """The image, with the pixels whose class changed."""
        image = self.images.seen(window.arrays, Frame(*window.about), SIDE)
        return differing_pixels(image, expected, actual)

    def _classes_at(self, planes: Array, across: Array, down: Array) -> Array:
        """The class at each point of a grid, whose lines are positions in the planes."""
        if not is_float(planes.dtype):
            rows, columns = (np.rint(each).astype(int) for each in (down, across))
            return planes[0][np.ix_(rows, columns)]
        top, left = int(down[0]), int(across[0])
        planes = planes[:, top : int(down[-1]) + 2, left : int(across[-1]) + 2]
        across, down = across - left, down - top
        if len(planes) == 1:
            return resampled(planes[0], across, down) > self.metadata.level
        best = np.full((len(down), len(across)), -np.inf, np.float32)
        classes = np.zeros(best.shape, np.uint16)
        for number in _contenders(planes):
            scores = resampled(planes[number], across, down)
            classes[scores > best] = number
            np.maximum(best, scores, out=best)
        return classes

    def _mask(self, label: Any) -> Array:
        is_packed = isinstance(label, str)
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(label)))) if is_packed else label

    def _planes(self, outputs: Arrays) -> Array:
        array = self.output("logits", outputs)[0]
        if array.ndim == 2:
            return array[None]
        return array.transpose(2, 0, 1) if self.metadata.channels_last else array

    def _inspect(self, items: Sequence[Item], data: TaskData) -> None:
        data.guess_preprocess(resize="stretch")
        outputs, found, names = data.run(items[0].value), self.metadata, self.preprocessing.classes
        array = self.find("logits", outputs, lambda a: a.ndim in (3, 4), ["out", "mask"])
        found.channels_last = array.ndim == 4 and self._has_classes_last(array.shape[1:])
        planes = self._planes(outputs)
        found.count = max(2, len(planes)) if is_float(planes.dtype) else len(names) or IGNORED
        if len(planes) == 1 and is_float(planes.dtype):
            every = (self._planes(data.run(item.value)) for item in data.surveyed(items))
            is_logits = are_logits(self.options, None, _refusing_class_numbers(every), False)
            self.options.scores = "logits" if is_logits else "probabilities"
            found.level = 0.0 if is_logits else 0.5
            data.note(f"The model gives one plane, so class 1 is where it is over {found.level}.")
        elif self.options.scores:
            raise TrtforgeError(
                "postprocess.scores has no effect: it is for an output of one plane of floats.",
                "Remove it.",
            )
        elif names and len(names) != found.count:
            raise self.misfit(f"{len(names)} classes are named", outputs)

    def _has_classes_last(self, shape: Sequence[int]) -> bool:
        """By the user's or the source's word, the classes' names, or the input's proportions."""
        if self.options.class_axis:
            return self.options.class_axis == "last"
        if "channels_last" in self.metadata.model_fields_set:
            return self.metadata.channels_last
        height, width = (span.opt for span in self.preprocessing.sizes)
        ends, count = (shape[0], shape[2]), len(self.preprocessing.classes)
        signs = (
            [size == count for size in ends],
            [size == 1 for size in ends],
            [abs(tall * width / height - wide) < 2 for tall, wide in (shape[1:], shape[:2])],
            [SMALLER * size <= min(shape[1], other) for size, other in (ends, ends[::-1])],
        )
        for is_first, is_last in signs:
            if is_first != is_last:
                return is_last
        raise TrtforgeError(
            f"the model's output is {list(shape)} for an image, so its classes could lie along the "
            "first axis or the last.",
            "Set `postprocess: {class_axis: first}` or `postprocess: {class_axis: last}`.",
        )

    def _numbers(self, values: set[int], ignored: int, data: TaskData) -> dict[int, int]:
        """The class for each value that a mask may hold."""
        count, is_own = self.metadata.count, self.options.ignore_label is not None
        if values == {0, IGNORED} and not is_own:
            if count != 2:
                raise TrtforgeError(
                    f"the masks in {data.labels} hold only 0 and 255, and the model has "
                    f"{count} classes.",
                    "Save class numbers in them, or set `postprocess: {ignore_label: 255}`.",
                )
            data.note("The masks hold only 0 and 255, so 255 was taken for class 1.")
            return {0: 0, IGNORED: 1}
        first = int(self.metadata.reduce_labels)
        if first:
            data.note("As in the model's processor, 0 in a mask is ignored, and 1 is class 0.")
        numbers = {0: NO_CLASS} | {number + first: number for number in range(count)}
        if is_own or count <= IGNORED:
            numbers[ignored] = NO_CLASS
            if ignored in values:
                data.note(f"Pixels whose label is {ignored} count in no score.")
        return numbers


def _refusing_class_numbers(planes: Iterable[Array]) -> Iterator[Array]:
    """Whole numbers past 1 would pass for logits, and every class but 0 for class 1."""
    for plane in planes:
        if plane.min() >= 0 and plane.max() > 1 and np.array_equal(plane, np.rint(plane)):
            raise TrtforgeError(
                "the model gives one plane of floats that are all whole, so they could be class "
                "numbers or logits.",
                "Export class numbers as integers, or set `postprocess: {scores: logits}`.",
            )
        yield plane


def _contenders(planes: Array) -> list[int]:
    """The classes that can win somewhere: between four cells, a score lies within theirs."""
    bounds = []
    for pick in (np.minimum, np.maximum):
        rows = pick(planes[:, 1:], planes[:, :-1]) if planes.shape[1] > 1 else planes
        bounds.append(pick(rows[..., 1:], rows[..., :-1]) if planes.shape[2] > 1 else rows)
    lowest, highest = bounds
    return np.flatnonzero(~(highest < lowest.max(0)).all((1, 2))).tolist()


def _positions(frame: Frame, axis: int, size: int) -> Array:
    return positions(frame, axis, size).clip(0, size - 1)


def _open_mask(file: Path, item: Item, data: TaskData) -> Array:
    stored = open_label(file, image_size(item.value, SEGMENTED_PIXEL_BYTES), data, "mask")
    if is_float(stored.dtype) and not np.array_equal(stored, np.rint(stored)):
        raise TrtforgeError(f"{file} holds fractions.", "Save whole class numbers in it.")
    if (mask := one_plane(stored)) is None:
        raise TrtforgeError(
            f"{file} holds colours, which do not say what class they stand for.",
            "Save it as a palette or grey PNG whose values are class numbers.",
        )
    return mask.astype(np.int32)
