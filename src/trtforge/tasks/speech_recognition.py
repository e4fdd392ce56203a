"""The words in an audio clip, judged by their error rate."""

import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import NOTHING, Compared, Decisions
from trtforge.tasks.generated import Generated
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.audio import LENGTHS, SUFFIXES, AudioEncoder, open_audio
from trtforge.tasks.modalities.spectra import MEL_FILTERS, Spectrum, stretches
from trtforge.tasks.task import Answer, Scale, Task, Used

COLUMNS = {
    "file": ("file_name", "file", "filename", "audio", "path", "audio_filepath", "id"),
    "text": ("text", "transcription", "transcript", "sentence", "label"),
}
TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
MARK = re.compile(r"<.*>|\[.*\]")
BLANKS = ("<blank>", "<blk>", "<pad>", "[pad]", "_", "-")


class SpeechRecognition(Task):
    """An answer is a transcript."""

    takes = "audio"
    extra, libraries = "audio", ("jiwer", "soundfile", "soxr")
    heads = {"ForCTC": ["logits"]}
    lengths = LENGTHS
    has_label_files = classes_are_tokens = True
    values_beside_classes = (0, 1)
    scales = {"wer": Scale(0.01, lower_is_better=True)}
    decides, decides_classes = "the words", False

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

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Greedy CTC: each frame's best token, without repeats and blanks."""
        best = np.concatenate(
            [self._frames(*each).argmax(1) for each in zip(outputs, abouts, strict=True)]
        )
        return {"text": " ".join(self._words(best))}

    def read(self, data: TaskData) -> Iterator[Item]:
        """A folder of audio clips, with their transcripts in a table."""
        from trtforge.tasks.readers.folders import files_in, labels_by_file

        names = files_in(data.path, SUFFIXES, "sounds", data.note, TABLES)
        inside = (file for file in sorted(data.path.iterdir()) if file.name.lower() in TABLES)
        table = data.labels or next(inside, None)
        texts: dict[str, str] = {}
        if table and data.labelled:
            texts = labels_by_file(table, COLUMNS, data.path, names, data.unused, may_be_empty=True)
            if len(texts) < len(names):
                data.note(f"Skipped {len(names) - len(texts)} sounds that {table} leaves out.")
            if silent := [name for name, text in texts.items() if not text]:
                data.note(f"These sounds have an empty transcript: {listed(silent)}.")
        self._inspect(data, data.path / next(iter(texts or names)))
        for name in (name for name in names if name in texts or not texts):
            yield Item(data.path / name, name, label=texts.get(name), id=name)

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The frames that are the window's own, and not its padding or its context."""
        name = self.preprocessing.outputs["logits"]
        return {name: (self._frames(actual, about), self._frames(expected, about))}

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """Each word. A changed word's gap is the least that the frames needed to give the text."""
        actual = np.concatenate([self._frames(each.actual, each.about) for each in windows])
        expected = np.concatenate([self._frames(each.expected, each.about) for each in windows])
        frames = Decisions.of_best(actual, expected)
        ours, theirs = self._words(frames.actual), self._words(frames.expected)

        def is_enough(gap: float) -> bool:
            return self._words(np.where(frames.gaps <= gap, frames.actual, frames.expected)) == ours

        # A letter that comes a frame later changes no word, however sure the reference was of it.
        gaps = np.unique([0, *frames.gaps])
        gap = gaps[min(bisect_left(gaps, True, key=is_enough), len(gaps) - 1)]
        words = _aligned(theirs, ours)
        return Decisions(words[:, 0], words[:, 1], np.full(len(words), gap), expected)

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """Their texts."""
        return (answer["text"] for answer in answers())

    def tally(self, answer: Answer, label: Any) -> Any:
        """The wrong words, and the true ones. Neither case nor punctuation counts."""
        import jiwer

        truth, ours = _bare(label), _bare(answer["text"])
        if not truth:
            return np.array([len(ours.split()), 0])
        found = jiwer.process_words(truth, ours)
        wrong = found.substitutions + found.deletions + found.insertions
        return np.array([wrong, len(truth.split())])

    def score(self, tallies: Any) -> dict[str, float]:
        """Over all words together."""
        wrong, words = tallies.sum(0)
        return {"wer": wrong / max(1, words)}

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The transcript."""
        return answers[0]["text"]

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

    def _words(self, tokens: Array) -> list[str]:
        return "".join(self._pieces[token] for token, _ in groupby(tokens.tolist())).split()

    def _frames(self, outputs: Arrays, about: Any) -> Array:
        frames = self.output("logits", outputs)[0]
        begin, end = (math.floor(share * len(frames) + 0.5) for share in about)
        return frames[begin:end]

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


class LoopedSpeech(Generated, SpeechRecognition):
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

    def tally(self, answer: Answer, label: Any) -> Any:
        """The steps, and then the words."""
        truth = label if isinstance(label, str) else label.text
        return np.array([*self.steps(answer, label), *super().tally(self.plain(answer), truth)])

    def score(self, tallies: Any) -> dict[str, float]:
        """Of the words alone."""
        return super().score(tallies[:, -2:])

    def _inspect(self, data: TaskData, sound: Path) -> None:
        self.name_outputs()

    def _arrays(self, wave: Array, length: int, note: Note) -> Arrays:
        if self.metadata.hop is None:
            return self.sounds.windows(wave, note)[0].arrays
        return {self.preprocessing.inputs[0]: self._spectrum(wave, length)[None]}

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum(np.load(self.folder / MEL_FILTERS), self.metadata.hop or 0)


def _aligned(expected: Sequence[str], actual: Sequence[str]) -> Array:
    """A row for each word of either: 0 for the reference's word, and 1 for another."""
    import jiwer

    counts = [0, 0, 0, len(actual)]
    if expected:
        found = jiwer.process_words(" ".join(expected), " ".join(actual))
        counts = [found.hits, found.substitutions, found.deletions, found.insertions]
    return np.repeat([[0, 0], [0, 1], [0, NOTHING], [NOTHING, 1]], counts, axis=0)


def _bare(text: str) -> str:
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    kept = (" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in plain)
    return " ".join(filter(None, (word.strip("'") for word in "".join(kept).split())))
