"""The words in an audio clip, judged by their error rate."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.data import TaskData
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.audio import LENGTHS, SUFFIXES, AudioEncoder, open_audio
from trtforge.tasks.modalities.spectra import MEL_FILTERS, Spectrum, stretches
from trtforge.tasks.task import OutputOptions, Scale
from trtforge.tasks.transcripts import (
    LoopedTranscription,
    Transcription,
    collapsed,
    transcribed_files,
)

FILE_HEADINGS = ("file_name", "file", "filename", "audio", "path", "audio_filepath", "id")
MARK = re.compile(r"<.*>|\[.*\]")
BLANKS = ("<blank>", "<blk>", "<pad>", "[pad]", "_", "-")


class SpeechRecognition(Transcription):
    """An answer is a transcript."""

    takes = "audio"
    extra, libraries = "audio", ("jiwer", "soundfile", "soxr")
    heads = {"ForCTC": ["logits"]}
    lengths, Options = LENGTHS, OutputOptions
    classes_are_tokens = True
    values_beside_classes = (0, 1)
    scales = {"wer": Scale(0.01, lower_is_better=True)}
    decides = "the words"

    def __new__(cls, preprocessing: Preprocessing, *_: Path) -> "SpeechRecognition":
        """This class decodes CTC. A model with a loop gets the other."""
        return object.__new__(LoopedSpeech if "end_tokens" in preprocessing.metadata else cls)

    @cached_property
    def sounds(self) -> AudioEncoder:
        """The encoder."""
        return AudioEncoder(self.preprocessing, self.folder)

    def encode(self, item: Any, note: Note) -> list[Window]:
        """An audio clip of any length."""
        return self.sounds.windows(item, note)

    def frames(self, outputs: Arrays, about: Any) -> Array:
        """Those that are the window's own, and not its padding or its context."""
        frames = self.output("logits", outputs)[0]
        begin, end = (math.floor(share * len(frames) + 0.5) for share in about)
        return frames[begin:end]

    def spelled(self, best: Sequence[Array], abouts: Sequence[Any]) -> str:
        """With single spaces between the words."""
        return " ".join(collapsed(np.concatenate(best), self._pieces).split())

    def units(self, text: str) -> Sequence[str]:
        """Its words."""
        return text.split()

    def normalized(self, text: str) -> str:
        """Neither case nor punctuation counts."""
        plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
        kept = (" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in plain)
        return " ".join(filter(None, (word.strip("'") for word in "".join(kept).split())))

    def read(self, data: TaskData) -> Iterator[Item]:
        """A folder of audio clips, with their transcripts in a table."""
        items = transcribed_files(data, SUFFIXES, "sounds", FILE_HEADINGS)
        self._inspect(data, items[0].value)
        return iter(items)

    def _inspect(self, data: TaskData, sound: Path) -> None:
        outputs = data.run(sound)
        logits = self.find("logits", outputs, lambda a: is_float(a.dtype) and a.ndim == 3, ["prob"])
        if not self.preprocessing.classes or logits.shape[2] - len(
            self.preprocessing.classes
        ) not in (0, 1):
            raise TrtforgeError(
                f"the model has {logits.shape[2]} tokens, and "
                f"{len(self.preprocessing.classes)} are named.",
                "List them under `classes` in the order of its output, with | for the space and "
                "<blank> for CTC's blank.",
            )

    @cached_property
    def _pieces(self) -> list[str]:
        """What each token writes. One past those that are named is the blank, as in NeMo."""
        names = [name.lower() for name in self.preprocessing.classes]
        blank = next((names.index(name) for name in BLANKS if name in names), None)
        spaces = {"|": " ", "<space>": " "}
        return [
            spaces.get(name, "" if at == blank or MARK.fullmatch(name) else name.replace("▁", " "))
            for at, name in enumerate([*self.preprocessing.classes, ""])
        ]


class LoopedSpeech(LoopedTranscription, SpeechRecognition):
    """A model that reads a stretch of sound, and then writes its words token by token."""

    def encode(self, item: Any, note: Note) -> list[Window]:
        """Each window says how many seconds it holds."""
        rate, length = self.sounds.audio.sample_rate, self.metadata.window
        pieces = list(stretches(open_audio(item, rate, note), length))
        if pieces[1:]:
            note(f"The sound is over {length / rate:g} s long, and was parted at pauses, in {{}}.")
        return [Window(self._arrays(piece, length, note), len(piece) / rate) for piece in pieces]

    def join(self, texts: Sequence[str]) -> str:
        """With single spaces."""
        return " ".join(" ".join(texts).split())

    def _inspect(self, data: TaskData, sound: Path) -> None:
        self.name_outputs()

    def _arrays(self, wave: Array, length: int, note: Note) -> Arrays:
        if self.metadata.hop is None:
            return self.sounds.windows(wave, note)[0].arrays
        return {self.preprocessing.inputs[0]: self._spectrum(wave, length)[None]}

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum(np.load(self.folder / MEL_FILTERS), self.metadata.hop or 0)
