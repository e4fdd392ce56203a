"""What the tasks share whose answer is a transcript: CTC decoding, error rates and label tables."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from trtforge.core.errors import listed
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import NOTHING, Compared, Decisions
from trtforge.tasks.generated import Generated
from trtforge.tasks.item import Item, Window
from trtforge.tasks.task import Answer, Task, Used

TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
TEXT_HEADINGS = ("text", "transcription", "transcript", "sentence", "label")


class Transcription(Task):
    """A CTC model, which scores every token in every frame, and is decoded greedily.

    A subclass says which frames a window has, what they spell, and what a text is counted in. Its
    one score is the error rate of those units.
    """

    has_label_files = True
    decides_classes = False

    def frames(self, outputs: Arrays, about: Any) -> Array:
        """A window's scores as `[frames, tokens]`, without any that no answer reads."""
        raise NotImplementedError

    def spelled(self, best: Sequence[Array], abouts: Sequence[Any]) -> str:
        """An item's text, from the best token of each frame in each of its windows."""
        raise NotImplementedError

    def units(self, text: str) -> Sequence[str]:
        """The words or the characters of a text."""
        raise NotImplementedError

    def normalized(self, text: str) -> str:
        """A text without the differences that do not count as errors."""
        raise NotImplementedError

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The text that each frame's best token spells."""
        best = [self.frames(*each).argmax(1) for each in zip(outputs, abouts, strict=True)]
        return {"text": self.spelled(best, abouts)}

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The window's frames."""
        name = self.preprocessing.outputs["logits"]
        return {name: (self.frames(actual, about), self.frames(expected, about))}

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """Each unit. A changed one's gap is the least that the frames needed to give the text."""
        abouts = [each.about for each in windows]
        actual = [self.frames(each.actual, each.about) for each in windows]
        expected = np.concatenate([self.frames(each.expected, each.about) for each in windows])
        frames = Decisions.of_best(np.concatenate(actual), expected)
        ends = np.cumsum([len(each) for each in actual[:-1]], dtype=int)

        def units(best: Array) -> Sequence[str]:
            return self.units(self.spelled(np.split(best, ends), abouts))

        ours, theirs = units(frames.actual), units(frames.expected)

        def is_enough(gap: float) -> bool:
            return units(np.where(frames.gaps <= gap, frames.actual, frames.expected)) == ours

        # A letter that comes a frame later changes no text, however sure the reference was of it.
        gaps = np.unique([0, *frames.gaps])
        gap = gaps[min(bisect_left(gaps, True, key=is_enough), len(gaps) - 1)]
        # In the order of `edit_counts`. Class 0 is the reference's unit, and 1 is another.
        kinds = [[0, 0], [0, 1], [0, NOTHING], [NOTHING, 1]]
        rows = np.repeat(kinds, edit_counts(theirs, ours), axis=0)
        return Decisions(rows[:, 0], rows[:, 1], np.full(len(rows), gap), expected)

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """Their texts."""
        return (answer["text"] for answer in answers())

    def tally(self, answer: Answer, label: Any) -> Any:
        """The number of errors, and the number of units in the label."""
        truth, ours = (self.units(self.normalized(text)) for text in (label, answer["text"]))
        return np.array([sum(edit_counts(truth, ours)[1:]), len(truth)])

    def score(self, tallies: Any) -> dict[str, float]:
        """The error rate over all items together."""
        errors, units = tallies.sum(0)
        return dict.fromkeys(self.scales, errors / max(1, units))

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The transcript."""
        return answers[0]["text"]


class LoopedTranscription(Generated, Transcription):
    """A model that writes its transcript token by token."""

    def tally(self, answer: Answer, label: Any) -> Any:
        """The steps, and then the errors in the text."""
        truth = label if isinstance(label, str) else label.text
        return np.array([*self.steps(answer, label), *super().tally(self.plain(answer), truth)])

    def score(self, tallies: Any) -> dict[str, float]:
        """The error rate of the text alone."""
        return super().score(tallies[:, -2:])


def collapsed(best: Array, pieces: Sequence[str]) -> str:
    """CTC's rule: a run of one token writes its piece once, and the blank's piece is empty."""
    return "".join(pieces[token] for token, _ in groupby(best.tolist()))


def edit_counts(expected: Sequence[str], actual: Sequence[str]) -> list[int]:
    """The hits, substitutions, deletions and insertions that lead from one list to the other."""
    import jiwer

    if not expected:
        return [0, 0, 0, len(actual)]
    # jiwer parts a text at white space, which a unit may be. So each unit goes by a number.
    numbers = {unit: str(number) for number, unit in enumerate([*expected, *actual])}
    truth, ours = (" ".join(numbers[unit] for unit in units) for units in (expected, actual))
    found = jiwer.process_words(truth, ours)
    return [found.hits, found.substitutions, found.deletions, found.insertions]


def transcribed_files(
    data: TaskData, suffixes: Collection[str], what: str, file_headings: Sequence[str]
) -> list[Item]:
    """A folder's files, with their transcripts from a table. Messages call the files `what`."""
    from trtforge.tasks.readers.folders import files_in, labels_by_file

    names = files_in(data.path, suffixes, what, data.note, TABLES)
    inside = [file for file in sorted(data.path.iterdir()) if file.name.lower() in TABLES]
    table = data.labels or next(iter(inside), None)
    if not (table and data.labelled):
        return [Item(data.path / name, name, id=name) for name in names]
    data.unused("files", [file.name for file in inside if file.resolve() != table.resolve()])
    columns = {"file": file_headings, "text": TEXT_HEADINGS}
    texts = labels_by_file(table, columns, data.path, names, data.unused, may_be_empty=True)
    if len(texts) < len(names):
        data.note(f"Skipped {len(names) - len(texts)} {what} that {table} leaves out.")
    if empty := [name for name, text in texts.items() if not text]:
        data.note(f"These {what} have an empty transcript: {listed(empty)}.")
    labelled = (name for name in names if name in texts)
    return [Item(data.path / name, name, label=texts[name], id=name) for name in labelled]
