"""The span of a context that answers a question, judged as SQuAD's own script judges it."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.activation import ScoreMetadata, ScoreOptions, are_logits
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import MOVED, NOTHING, Compared, Decisions
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.texts import TextEncoder, text_pair
from trtforge.tasks.task import Answer, Scale, Task, Used, softmax

# As in the scripts that these models are trained and scored with.
OVERLAP, LONGEST_ANSWER = 128, 30
LENGTHS = np.arange(LONGEST_ANSWER)
COLUMNS = {
    "question": ("question", "query"),
    "context": ("context", "passage", "text"),
    "answer": ("answer", "answers", "answer_text", "label"),
    "id": ("id",),
}
LEAST_PROBABILITY = 1e-4  # The logarithm of less would be mostly rounding, in 16 bits.
ROLES = ("start", "end")


class Span(NamedTuple):
    """An answer. The span that stands for no answer has no characters, and token 0."""

    logit: float
    """The sum of those of its first and last token."""
    probability: float
    characters: tuple[int, int]
    window: int
    tokens: tuple[int, int]


class ReaderMetadata(ScoreMetadata):
    """What the data showed."""

    abstains: bool = False
    """Whether some questions have no answer, so that the model may give none."""


class QuestionAnswering(Task):
    """An answer is a span of the context, with its place and its probability."""

    takes = "text"
    extra, libraries = "text", ("tokenizers",)
    head_metadata = {"logits": True}
    Options, Metadata = ScoreOptions, ReaderMetadata
    options: ScoreOptions
    metadata: ReaderMetadata
    item_columns = {"text": COLUMNS["question"], "text_pair": COLUMNS["context"]}
    heads = dict.fromkeys(
        ("ForQuestionAnswering", "ForQuestionAnsweringSimple"), ("start_logits", "end_logits")
    )
    lengths = Range(min=96, opt=384, max=384)
    scales = {"f1": Scale(0.01), "exact_match": Scale(0.01)}
    decides, decides_classes = "the questions", False
    likely_settings = ("the names of the outputs, which say which is the start and the end",)

    @cached_property
    def texts(self) -> TextEncoder:
        """The encoder."""
        return TextEncoder(self.preprocessing, self.folder)

    def encode(self, item: Any, note: Note) -> list[Window]:
        """A question and a context. Every window holds the question."""
        question, context = text_pair(item, COLUMNS["question"], COLUMNS["context"])
        if not (context and context.strip()):
            raise TrtforgeError("a question needs its context.", "Give (question, context).")
        tokens, most = (
            self.texts.tokens(question.strip(), context),
            self.preprocessing.sizes[0].max // 2,
        )
        if len(tokens.span(0)) > most and len(tokens.ids) > self.preprocessing.sizes[0].max:
            note(f"The question was cut to {most} tokens in {{}}.")
            tokens = tokens.keeping(0, 0, most)
        pieces = [piece for _, piece in self.texts.windows(tokens, 1, OVERLAP)]
        if pieces[1:]:
            note("The context is longer than `shapes` allows, and was run in windows, in {}.")
        length, windows = self.preprocessing.padded_length(len(pieces[0].ids)), list[Window]()
        for piece in pieces:
            span, start = piece.span(1), self.texts.start(piece, length)
            about = {
                "places": [start, *(start + at for at in span)],
                "offsets": piece.offsets[span.start : span.stop],
                "context": "" if windows else context,
            }
            windows.append(Window(self.texts.arrays(piece, length), about))
        return windows

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The best span, with its place in the context."""
        context, span = abouts[0]["context"], self._best_span(outputs, abouts)
        start, end = span.characters
        start = end - len(context[start:end].lstrip())
        return {"answer": context[start:end], "score": span.probability, "start": start, "end": end}

    @classmethod
    def class_names(cls, labels: Sequence[str]) -> list[list[str]]:
        """It has no classes."""
        return []

    def read(self, data: TaskData) -> Iterator[Item]:
        """A SQuAD file, or a table with a row for each question."""
        from trtforge.tasks.readers.tables import SUFFIXES

        outputs = data.run(("a question", "a context"))
        for role in ROLES:
            self.find(role, outputs, lambda a: is_float(a.dtype) and a.ndim == 2)
        file, unanswered = data.file(".json", *SUFFIXES), list[str]()
        items = []
        for item in _squad(file) if file.suffix.lower() == ".json" else _table(file, data):
            if not all(isinstance(text, str) and text.strip() for text in item.value):
                raise TrtforgeError(f"{item.place} lacks its question or context.", "Fill it in.")
            item.label = item.label if data.labelled else None
            unanswered += [item.place] if item.label in ([], "") else []
            items.append(item)
            yield item
        runs = (data.run(item.value) for item in data.surveyed(items))
        every = (self.output(role, found) for found in runs for role in ROLES)
        self.metadata.logits = are_logits(self.options, self.metadata.logits, every, compete=False)
        if unanswered:
            self.metadata.abstains = True
            data.note(
                f"{len(unanswered):,} questions have no answer (the first is {unanswered[0]}), so "
                "the model may give none."
            )

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Neither the padding nor the question."""
        return {
            self.preprocessing.outputs[role]: (
                self._logits(role, actual, about),
                self._logits(role, expected, about),
            )
            for role in ROLES
        }

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """The choice of a span."""
        actual, expected, abouts = zip(*windows, strict=True)
        ours, theirs = self._best_span(actual, abouts), self._best_span(expected, abouts)
        logits = [self._logits(role, expected[ours.window], abouts[ours.window]) for role in ROLES]
        gap = theirs.logit - sum(own[at] for own, at in zip(logits, ours.tokens, strict=True))
        choice = 0 if ours.characters == theirs.characters else MOVED
        choice = NOTHING if choice == MOVED and ours.characters == (0, 0) else choice
        return Decisions(np.array([0]), np.array([choice]), np.abs([gap]), np.array(logits))

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """Their texts."""
        return (answer["answer"] for answer in answers())

    def tally(self, answer: Answer, label: Any) -> Any:
        """F1 and exact match against the nearest of the right answers."""
        ours = _words(answer["answer"])
        truths = list(filter(None, map(_words, [label] if isinstance(label, str) else label)))
        pairs = [(_f1(ours, truth), ours == truth) for truth in truths or [[]]]
        return np.max(pairs, 0)

    def score(self, tallies: Any) -> dict[str, float]:
        """Means over the questions."""
        return dict(zip(self.scales, tallies.mean(0), strict=True))

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The answer's text."""
        return answers[0]["answer"] or "(no answer)"

    def _best_span(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Span:
        """The span with the best sum of logits. A window's first token stands for no answer."""
        spans, nothing = list[Span](), list[Span]()
        for window, (found, about) in enumerate(zip(outputs, abouts, strict=True)):
            starts, ends = (self._logits(role, found, about) for role in ROLES)
            at_start, at_end, offsets = softmax(starts), softmax(ends), about["offsets"]
            probability = float(at_start[0] * at_end[0])
            nothing.append(Span(starts[0] + ends[0], probability, (0, 0), window, (0, 0)))
            if count := len(offsets):
                # A span that would pass the context's end stands for the one that stops there.
                lasts = np.minimum(np.arange(count)[:, None] + LENGTHS, count - 1)
                sums = starts[1:, None] + ends[1:][lasts]
                a, extra = divmod(int(sums.argmax()), LONGEST_ANSWER)
                b = a + extra
                probability = float(at_start[a + 1] * at_end[b + 1])
                characters = offsets[a][0], offsets[b][1]
                spans.append(Span(sums[a, extra], probability, characters, window, (a + 1, b + 1)))
        if self.metadata.abstains or not spans:
            spans.append(min(nothing))
        return max(spans, key=lambda span: span.logit)

    def _logits(self, role: str, outputs: Arrays, about: Any) -> Array:
        scores = self.output(role, outputs)[0, about["places"]]
        return np.log(scores.clip(LEAST_PROBABILITY)) if self.metadata.logits is False else scores


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _f1(ours: list[str], truth: list[str]) -> float:
    shared = (Counter(ours) & Counter(truth)).total()
    return 2 * shared / (len(ours) + len(truth)) if ours or truth else 1.0


def _squad(file: Path) -> Iterator[Item]:
    from trtforge.tasks.readers.tables import read_json

    document, way_out = read_json(file), "Give it SQuAD's form: data, paragraphs, qas, answers."
    with explained(f"{file} is not a SQuAD file.", way_out):
        paragraphs = [each for article in document["data"] for each in article["paragraphs"]]
        questions = [(each, paragraph) for paragraph in paragraphs for each in paragraph["qas"]]
    for number, (each, paragraph) in enumerate(questions, 1):
        with explained(f"cannot read question {number} of {file}.", way_out):
            name = each.get("id", number)
            with explained(f"cannot read question {name} of {file}.", way_out):
                answers = each.get("answers")
                label = answers and [str(answer["text"]) for answer in answers]
                value, place = (
                    (each["question"], paragraph["context"]),
                    f"question {name} of {file}",
                )
        yield Item(value, str(value[0])[:200], place, label, name)


def _table(file: Path, data: TaskData) -> Iterator[Item]:
    from trtforge.tasks.readers.tables import read_rows

    for line, row in read_rows(file, COLUMNS, data.unused):
        value, place = (row["question"], row.get("context")), f"line {line} of {file}"
        label = row.get("answer") and _answers(row["answer"], row.get("context", ""), place)
        yield Item(value, row["question"][:200], place, label, row.get("id") or line)


def _answers(cell: str, context: str, place: str) -> str | list[str]:
    """One answer, or several: as a list, or as the data sets of Hugging Face have them."""
    from trtforge.tasks.readers.list_cells import parse_cell

    several: Any = parse_cell(cell, place)
    # An answer is a span of its context, so one such as "[1]" that is found there is no list.
    if several is None or (several and cell in context):
        return cell
    way_out = 'Give a text, a list of texts, or a dict that has those under "text".'
    with explained(f"cannot read the answers on {place}.", way_out):
        several = several["text"] if isinstance(several, dict) else several
        several = several if isinstance(several, list) else [several]
        texts = [each["text"] if isinstance(each, dict) else each for each in several]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise TrtforgeError(f"cannot read the answers on {place}.", way_out)
    return list(map(str, texts))
