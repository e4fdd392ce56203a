"""The text in the image of one line, judged by its character error rate."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.errors import TrtforgeError
from trtforge.core.logs import log
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.activation import are_in_unit_range
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.generated import LoopMetadata
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.image_files import SUFFIXES, open_image
from trtforge.tasks.modalities.images import ImageEncoder
from trtforge.tasks.modalities.text_lines import LineEncoder
from trtforge.tasks.task import Answer, OutputOptions, Scale, TaskMetadata
from trtforge.tasks.text_recognition import alphabet, seams
from trtforge.tasks.transcripts import (
    LoopedTranscription,
    Transcription,
    collapsed,
    transcribed_files,
)

FILE_HEADINGS = ("file_name", "file", "filename", "image", "path", "image_path", "id")
LEAST_WIDTH, USUAL_WIDTH, MOST_WIDTH = 32, 320, 3200
SURVEYED = 8
NO_BREAK_SPACES = str.maketrans("\u00a0\u202f", "  ")


class LineOptions(OutputOptions):
    """How texts are scored."""

    ignore_case: bool | None = None


class LineMetadata(TaskMetadata):
    """What the source and the first lines showed of a CTC model."""

    line_height: int | None = None
    """The height that the model's library scales a line to, for a graph that takes any."""
    least_width: int | None = None
    """The width that its library pads a shorter line to."""
    token_axis: int = -1
    logits: bool = True
    """False where the model gives probabilities."""


class TextRecognition(Transcription):
    """An answer is the line's text."""

    takes = "image"
    extra, libraries = "ocr", ("jiwer", "python-bidi")
    heads = {"ForTextRecognition": ["last_hidden_state"]}
    Options = LineOptions
    Metadata: ClassVar[type[Any]] = LineMetadata
    options: LineOptions
    metadata: Any
    pads_width = True
    values_beside_classes = alphabet.UNLISTED
    likely_settings = ("classes", "postprocess.ignore_case")
    scales = {"cer": Scale(0.01, lower_is_better=True)}
    decides = "the characters"

    def __new__(cls, preprocessing: Preprocessing, *_: Path) -> "TextRecognition":
        """This class decodes CTC. A model with a loop gets the other."""
        return object.__new__(LoopedText if "end_tokens" in preprocessing.metadata else cls)

    @classmethod
    def default_sides(cls, metadata: Mapping[str, Any]) -> dict[str, Range]:
        """Any width from one character's up to a long line's."""
        known = LineMetadata.model_validate(metadata)
        widths = Range(min=known.least_width or LEAST_WIDTH, opt=USUAL_WIDTH, max=MOST_WIDTH)
        heights = {"height": Range.only(known.line_height)} if known.line_height else {}
        return heights | {"width": widths}

    @classmethod
    def listed_classes(
        cls, lines: list[str], file: Path, fits: Callable[[list[str]], bool]
    ) -> list[str]:
        """A dictionary file's characters."""
        from trtforge.tasks.readers.name_lists import characters_of

        return characters_of(lines, file, fits)

    def encode(self, item: Any, note: Note) -> list[Window]:
        """A line of any width."""
        return self._lines.windows(open_image(item, note), note)

    def frames(self, outputs: Arrays, about: Any) -> Array:
        """All of them, as a character may be given a little past its line's end."""
        scores = np.moveaxis(self.output("logits", outputs), self.metadata.token_axis, -1)
        return scores.reshape(-1, scores.shape[-1])

    def spelled(self, best: Sequence[Array], abouts: Sequence[Any]) -> str:
        """With its spaces as the model gives them."""
        tokens = seams.joined(best, abouts, self._pieces.index(""))
        return alphabet.in_reading_order(collapsed(tokens, self._pieces))

    def units(self, text: str) -> Sequence[str]:
        """Its characters."""
        return text

    def normalized(self, text: str) -> str:
        """Without spaces at its ends, and with one code for an accent and one for a space."""
        text = text.casefold() if self.options.ignore_case else text
        return unicodedata.normalize("NFC", text).translate(NO_BREAK_SPACES).strip()

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """A gap between two probabilities is a share already, and needs no scale."""
        found = super().decisions(windows)
        return found if self.metadata.logits else replace(found, scores=None)

    def read(self, data: TaskData) -> Iterator[Item]:
        """A folder of lines, with their texts in a table."""
        if data.path.exists():
            items = transcribed_files(data, SUFFIXES, "images", FILE_HEADINGS)
        else:
            items = data.images()
        self._inspect(data, data.surveyed(items)[:SURVEYED])
        return iter(items)

    def _inspect(self, data: TaskData, items: Sequence[Item]) -> None:
        self._settle_preprocess(data)
        self.find("logits", data.run(items[0].value), _could_be_frames, ["prob", "softmax"])
        scores = [self.output("logits", data.run(item.value)) for item in items]
        classes = self.preprocessing.classes
        # Frames come before or after the tokens, and the batch before or after the frames.
        axes = [
            axis
            for axis in reversed(range(scores[0].ndim))
            if all(
                a.shape[axis] > 1 and a.shape[axis] - len(classes) in alphabet.UNLISTED
                for a in scores
            )
        ]
        if not (classes and axes):
            raise alphabet.count_error(scores[0].shape[-1], classes)
        self.metadata.token_axis = axes[0]
        self.metadata.logits = not all(map(are_in_unit_range, scores))
        best = [each.argmax(axes[0]).ravel() for each in scores]
        count = scores[0].shape[axes[0]]
        self.preprocessing.classes = alphabet.completed(classes, count, best, data.note)

    def _settle_preprocess(self, data: TaskData) -> None:
        data.guess_preprocess(resize="letterbox", mean=[0.5], std=[0.5])
        settings = self.preprocessing.image
        if settings is None or settings.resize == "crop" or settings.crop_fraction != 1:
            raise TrtforgeError(
                "preprocess: cropping a line would cut off its text.",
                "Set `resize` to letterbox or stretch, with no `crop_fraction`.",
            )
        if settings.resize == "letterbox" and settings.fill == ImagePreprocess().fill:
            # That default is a detector's. Recognisers are trained with zeros as their padding.
            levels = np.rint(np.divide(settings.mean, settings.scale)).clip(0, 255).astype(int)
            settings.fill = (levels[::-1] if settings.channels == "bgr" else levels).tolist()
            data.note(
                f"Lines are padded with the colour {settings.fill}, which the model gets as 0."
            )

    @cached_property
    def _lines(self) -> LineEncoder:
        return LineEncoder(self.preprocessing, self.folder)

    @cached_property
    def _pieces(self) -> list[str]:
        return alphabet.pieces_of(self.preprocessing.classes)


class LoopedText(LoopedTranscription, TextRecognition):
    """A model that reads an image at one size, and then writes its text token by token."""

    metadata: LoopMetadata

    def encode(self, item: Any, note: Note) -> list[Window]:
        """As the model's own processor prepares it."""
        height, width = (span.opt for span in self.preprocessing.sizes)
        return [Window(self._images.arrays(open_image(item, note), height, width))]

    def answers(self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any]) -> list[Any]:
        """The log is told of a text that had no room to end."""
        written: list[Answer] = list(map(self.decode, outputs, abouts))
        for (tokens,) in (each.tokens for each in written):
            if tokens[-1] not in self.metadata.end_tokens:
                log.warning(f"A text stops after {len(tokens)} tokens, which is `shapes.output`.")
        return list(map(self.plain, written))

    def _inspect(self, data: TaskData, items: Sequence[Item]) -> None:
        data.guess_preprocess(resize="stretch")
        self.name_outputs()

    @cached_property
    def _images(self) -> ImageEncoder:
        """With no task, it leaves the resizing to the processor, as it does for a classifier."""
        return ImageEncoder(self.preprocessing.model_copy(update={"task": None}), self.folder)


def _could_be_frames(array: Array) -> bool:
    return is_float(array.dtype) and array.ndim >= 3 and np.squeeze(array).ndim <= 2
