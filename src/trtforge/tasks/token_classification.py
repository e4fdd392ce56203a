"""Entities in a text, from a tag for each word, judged by F1 over whole entities."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.tensors import Arrays, is_float
from trtforge.tasks.activation import ScoreMetadata, ScoreOptions, are_logits
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.texts import TextEncoder
from trtforge.tasks.tags import tag_parts, tagged_entities
from trtforge.tasks.task import Answer, OutputOptions, Scale, Task, Used, is_texts, softmax

OVERLAP = 64


class TagOptions(OutputOptions, ScoreOptions):
    """Which output holds the tags' scores, and what they are."""


class TokenClassification(Task):
    """An answer is a list of entities, each with its label, score and characters."""

    takes, has_scored_entries = "text", True
    extra, libraries = "text", ("tokenizers",)
    heads = {"ForTokenClassification": ["logits"]}
    lengths = Range(min=16, opt=128, max=512)
    head_metadata = {"logits": True}
    Options, Metadata = TagOptions, ScoreMetadata
    options: TagOptions
    metadata: ScoreMetadata
    scales = {"f1": Scale(0.01)}
    decides = "the tagged words"

    @cached_property
    def texts(self) -> TextEncoder:
        """The encoder."""
        return TextEncoder(self.preprocessing, self.folder)

    @classmethod
    def typed_item(cls, text: str) -> Any:
        """A list of texts is a sentence's words."""
        from trtforge.tasks.readers.list_cells import parse_cell

        return value if is_texts(value := parse_cell(text, "the item")) else text

    def encode(self, item: Any, note: Note) -> list[Window]:
        """A text, or its words. Places then count in those words, joined by spaces."""
        is_words = isinstance(item, list | tuple) and all(isinstance(each, str) for each in item)
        if not (is_words or isinstance(item, str)):
            raise TrtforgeError("a tagger takes a text, or a list of its words.")
        text = " ".join(item) if is_words else item
        tokens = self.texts.tokens(text)
        offsets = [tokens.offsets[at] for at in tokens.span(0)]
        spans = _spans(item) if is_words else _own_words(text, offsets, tokens)
        # A word's tag is that of its first token. A word of nothing but control marks has none.
        # The space before a word may be a token of its own, which is then that first token.
        ends = [end for _, end in offsets]
        firsts = [bisect_right(ends, at - (at == 0 or text[at - 1] == " ")) for at, _ in spans]
        words = [
            (first, *span)
            for first, span in zip(firsts, spans, strict=True)
            if first < len(offsets) and offsets[first][0] < span[1]
        ]
        pieces = list(self.texts.windows(tokens, 0, OVERLAP))
        if pieces[1:]:
            note("The text is longer than `shapes` allows, and was run in windows, in {}.")
        length, windows = self.preprocessing.padded_length(len(pieces[0][1].ids)), list[Window]()
        joins = [(a + len(piece.span(0)) + b) // 2 for (a, piece), (b, _) in pairwise(pieces)]
        for (start, piece), low, high in zip(pieces, [0, *joins], [*joins, len(ends)], strict=True):
            shift = self.texts.start(piece, length) + piece.span(0).start - start
            begin, end = (bisect_left(words, at, key=itemgetter(0)) for at in (low, high))
            own = [[first + shift, *span] for first, *span in words[begin:end]]
            about = {"words": own, "text": "" if windows else text}
            windows.append(Window(self.texts.arrays(piece, length), about))
        return windows

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Runs of words, in any of the usual schemes: BIO, IOB1, IO, BIOES and BILOU."""
        entities: list[dict[str, Any]] = []
        is_open = False
        for found, about in zip(outputs, abouts, strict=True):
            rows = self._rows(found, about)
            rows = rows if self.metadata.logits is False else softmax(rows)
            for probabilities, (_, start, end) in zip(rows, about["words"], strict=True):
                mark, kind = tag_parts(self.class_name(int(probabilities.argmax())))
                if kind and not (is_open and mark in "IE" and entities[-1]["label"] == kind):
                    entities.append({"label": kind, "score": [], "start": start})
                if kind:
                    entities[-1]["score"].append(float(probabilities.max()))
                    entities[-1]["end"] = end
                is_open = mark in "BI"
        return [each | {"score": float(np.mean(each["score"]))} for each in entities]

    def read(self, data: TaskData) -> Iterator[Item]:
        """CoNLL columns, or a table with lists of `tokens` and `tags`."""
        from trtforge.tasks.readers.tagged_texts import read_sentences

        outputs = data.run("a text")
        logits = self.find("logits", outputs, lambda a: is_float(a.dtype) and a.ndim == 3)
        if len(self.preprocessing.classes) != logits.shape[2]:
            raise TrtforgeError(
                f"the model has {logits.shape[2]} tags, and "
                f"{len(self.preprocessing.classes)} are named.",
                "List them under `classes` in the order of its output, such as [O, B-PER, I-PER].",
            )
        file, known = data.file(), {tag_parts(tag)[1] for tag in self.preprocessing.classes} - {""}
        seen, items = set[str](), list[Item]()
        for line, words, tags, name in read_sentences(file, known, data.unused):
            place, label = f"line {line} of {file}", None
            if tags is not None and data.labelled:
                if all(isinstance(tag, int) for tag in tags):
                    data.note("The tags are numbers, and were taken for the model's own.")
                named = [self._tag(tag, place) for tag in tags]
                seen.update(tag_parts(tag)[1] for tag in named)
                label = {"tags": tags, "entities": _entities(named, words)}
            item = Item(words, " ".join(words)[:200], place, label, line if name is None else name)
            items.append(Item(words, item.name))
            yield item
        every = (self.output("logits", data.run(item.value)) for item in data.surveyed(items))
        self.metadata.logits = are_logits(self.options, self.metadata.logits, every, compete=True)
        _compare_kinds(known, seen - {""}, data)

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The first token of each word."""
        return {
            self.preprocessing.outputs["logits"]: (
                self._rows(actual, about),
                self._rows(expected, about),
            )
        }

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """The tag of each word."""
        ours = np.concatenate([self._rows(each.actual, each.about) for each in windows])
        theirs = np.concatenate([self._rows(each.expected, each.about) for each in windows])
        outside = [at for at, tag in enumerate(self.preprocessing.classes) if not tag_parts(tag)[1]]
        return Decisions.of_best(ours, theirs, outside)

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """Without their scores."""
        return ({"entities": list(_plain(answer))} for answer in answers())

    def tally(self, answer: Answer, label: Any) -> Any:
        """How many entities are right, found and true."""
        found, true = _plain(answer), {tuple(each) for each in label["entities"]}
        return np.array([len(found & true), len(found), len(true)])

    def score(self, tallies: Any) -> dict[str, float]:
        """Over all entities together, as seqeval's micro average is."""
        right, found, true = tallies.sum(0)
        return {"f1": 2 * right / (found + true)} if found + true else {}

    def written(self, label: Any) -> Any:
        """A tag for each word."""
        return label["tags"]

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The text, with its entities marked."""
        text, pieces, done = windows[0].about["text"], list[str](), 0
        for each in answers[0]:
            start, end = max(each["start"], done), each["end"]
            pieces.append(f"{text[done:start]}[{text[start:end]}]{each['label']}")
            done = end
        return "".join([*pieces, text[done:]])

    def _rows(self, outputs: Arrays, about: Any) -> Any:
        return self.output("logits", outputs)[0, [word[0] for word in about["words"]]]

    def _tag(self, tag: Any, place: str) -> str:
        if isinstance(tag, str) and tag.strip():
            return tag.strip()
        if not (isinstance(tag, int) and 0 <= tag < len(self.preprocessing.classes)):
            raise TrtforgeError(
                f"{place} has the tag {tag!r}.",
                f"Give one of {listed(self.preprocessing.classes)}.",
            )
        return self.preprocessing.classes[tag]


def _plain(answer: Answer) -> set[tuple[Any, ...]]:
    return {(each["label"].casefold(), each["start"], each["end"]) for each in answer}


def _spans(words: Sequence[str]) -> list[tuple[int, int]]:
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def _own_words(text: str, offsets: Sequence[tuple[int, int]], tokens: Any) -> list[tuple[int, int]]:
    """The words as the tokenizer finds them, without the spaces that some count in."""
    spans: dict[int, tuple[int, int]] = {}
    for at, (start, end) in zip(tokens.span(0), offsets, strict=True):
        spans[tokens.words[at]] = spans.get(tokens.words[at], (start, end))[0], end
    trimmed = ((end - len(text[start:end].lstrip()), end) for start, end in spans.values())
    return [(start, end) for start, end in trimmed if start < end]


def _entities(tags: Sequence[str], words: Sequence[str]) -> list[list[Any]]:
    spans = _spans(words)
    return [[kind.casefold(), spans[a][0], spans[b][1]] for kind, a, b in tagged_entities(tags)]


def _compare_kinds(known: set[str], seen: set[str], data: TaskData) -> None:
    ours, theirs = ({kind.casefold(): kind for kind in each} for each in (known, seen))
    if theirs and not ours.keys() & theirs.keys():
        raise TrtforgeError(
            f"{data.path} has the entities {listed(sorted(seen))}, and the model finds "
            f"{listed(sorted(known))}.",
            "List the model's tags under `classes` in the data's words, or set `labels: none`.",
        )
    if unknown := sorted(theirs[kind] for kind in theirs.keys() - ours.keys()):
        data.note(f"The model has no tag for {listed(unknown)}, so it misses all of those.")
    if theirs and (absent := sorted(ours[kind] for kind in ours.keys() - theirs.keys())):
        data.note(f"The data has no {listed(absent)}, so any that the model finds are wrong.")
