"""Entities in a text, from a tag for each word, judged by F1 over whole entities."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.config.data import Range
from trtforge.errors import TrtforgeError, explained, listed
from trtforge.items.item import Item, Note, Window
from trtforge.items.source import Source
from trtforge.items.task import Answer, Scale, Task, Used, softmax
from trtforge.items.texts import Texts
from trtforge.tensors import Arrays, is_float

OVERLAP = 64
TAG = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE)
SNIFFED_LINES = 5000
Sentence = tuple[int, list[str], list[Any] | None, Any]
"""Its line, words, tags and id."""


class TokenClassification(Task):
    takes = "text"
    heads = {"ForTokenClassification": ["logits"]}
    lengths = Range(min=16, opt=128, max=512)
    scales = {"f1": Scale(0.01)}

    @cached_property
    def texts(self) -> Texts:
        """The encoder."""
        return Texts(self.how, self.folder)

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
        length, windows = self.how.padded_length(len(pieces[0][1].ids)), list[Window]()
        joins = [(a + len(piece.span(0)) + b) // 2 for (a, piece), (b, _) in pairwise(pieces)]
        for (start, piece), low, high in zip(pieces, [0, *joins], [*joins, len(ends)], strict=True):
            shift = self.texts.start(piece, length) + piece.span(0).start - start
            own = [[first + shift, *span] for first, *span in words if low <= first < high]
            about = {"words": own, "text": "" if windows else text}
            windows.append(Window(self.texts.arrays(piece, length), about))
        return windows

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Runs of words, in any of the usual schemes: BIO, IOB1, IO, BIOES and BILOU."""
        entities: list[dict[str, Any]] = []
        is_open = False
        for found, about in zip(outputs, abouts, strict=True):
            rows = softmax(self._rows(found, about))
            for chances, (_, start, end) in zip(rows, about["words"], strict=True):
                mark, kind = _parts(self.class_name(int(chances.argmax())))
                if kind and not (is_open and mark in "IE" and entities[-1]["label"] == kind):
                    entities.append({"label": kind, "score": [], "start": start})
                if kind:
                    entities[-1]["score"].append(float(chances.max()))
                    entities[-1]["end"] = end
                is_open = mark in "BI"
        return [each | {"score": float(np.mean(each["score"]))} for each in entities]

    def read(self, source: Source) -> Iterator[Item]:
        """CoNLL columns, or JSON Lines with `tokens` and `tags`."""
        outputs = source.run("a text")
        logits = self.find("logits", outputs, lambda a: is_float(a.dtype) and a.ndim == 3)
        if len(self.how.classes) != logits.shape[2]:
            raise TrtforgeError(
                f"the model has {logits.shape[2]} tags, and {len(self.how.classes)} are named.",
                "List them under `classes` in the order of its output, such as [O, B-PER, I-PER].",
            )
        file, known = source.file(), {_parts(tag)[1] for tag in self.how.classes} - {""}
        is_json = file.suffix.lower() in (".jsonl", ".ndjson")
        seen = set[str]()
        for line, words, tags, name in _json(file, source) if is_json else _conll(file, known):
            place, label = f"line {line} of {file}", None
            if tags is not None and source.labelled:
                if all(isinstance(tag, int) for tag in tags):
                    source.note("The tags are numbers, and were taken for the model's own.")
                named = [self._tag(tag, place) for tag in tags]
                seen.update(_parts(tag)[1] for tag in named)
                label = {"tags": tags, "entities": _entities(named, words)}
            yield Item(words, " ".join(words)[:200], place, label, line if name is None else name)
        _compare_kinds(known, seen - {""}, source)

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """The first token of each word."""
        return {
            self.how.outputs["logits"]: (self._rows(actual, about), self._rows(expected, about))
        }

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
        text = windows[0].about["text"]
        for each in reversed(answers[0]):
            start, end = each["start"], each["end"]
            text = f"{text[:start]}[{text[start:end]}]{each['label']}{text[end:]}"
        return text

    def _rows(self, outputs: Arrays, about: Any) -> Any:
        return self.output("logits", outputs)[0, [word[0] for word in about["words"]]]

    def _tag(self, tag: Any, place: str) -> str:
        if isinstance(tag, str) and tag.strip():
            return tag.strip()
        if not (isinstance(tag, int) and 0 <= tag < len(self.how.classes)):
            raise TrtforgeError(
                f"{place} has the tag {tag!r}.", f"Give one of {listed(self.how.classes)}."
            )
        return self.how.classes[tag]


def _parts(tag: str) -> tuple[str, str]:
    """A tag's place in its entity, as B, I, E, S or O, and the entity's kind."""
    if match := TAG.fullmatch(tag):
        return {"L": "E", "U": "S"}.get(match[1].upper(), match[1].upper()), match[2]
    return ("O", "") if tag.upper() == "O" else ("I", tag)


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
    from seqeval.metrics.sequence_labeling import get_entities

    spans, tags = _spans(words), ["-".join(_parts(tag)).rstrip("-") for tag in tags]
    return [[kind.casefold(), spans[a][0], spans[b][1]] for kind, a, b in get_entities(tags)]


def _compare_kinds(known: set[str], seen: set[str], source: Source) -> None:
    ours, theirs = ({kind.casefold(): kind for kind in each} for each in (known, seen))
    if theirs and not ours.keys() & theirs.keys():
        raise TrtforgeError(
            f"{source.data} has the entities {listed(sorted(seen))}, and the model finds "
            f"{listed(sorted(known))}.",
            "List the model's tags under `classes` in the data's words, or set `labels: none`.",
        )
    if unknown := sorted(theirs[kind] for kind in theirs.keys() - ours.keys()):
        source.note(f"The model has no tag for {listed(unknown)}, so it misses all of those.")
    if theirs and (absent := sorted(ours[kind] for kind in ours.keys() - theirs.keys())):
        source.note(f"The data has no {listed(absent)}, so any that the model finds are wrong.")


def _json(file: Path, source: Source) -> Iterator[Sentence]:
    from trtforge.datasets.tables import open_text

    with open_text(file) as stream:
        for number, line in ((n, line) for n, line in enumerate(stream, 1) if line.strip()):
            with explained(f"{file}, line {number}, is not a JSON object.", "Write one a line."):
                row = {key.strip().lower(): value for key, value in json.loads(line).items()}
            words, tags = (
                next((row.pop(name) for name in names if name in row), None)
                for names in (("tokens", "words"), ("tags", "ner_tags", "labels"))
            )
            name = row.pop("id", None)
            source.unused("fields", row)
            if not (words and isinstance(words, list)):
                raise TrtforgeError(f"{file}, line {number}, has no list of `tokens`.", "Add it.")
            if tags is not None and not (isinstance(tags, list) and len(tags) == len(words)):
                raise TrtforgeError(
                    f"{file}, line {number}, has {len(words)} tokens, and not as many tags.",
                    "Give a list with one tag for each token.",
                )
            yield number, list(map(str, words)), tags, name


def _conll(file: Path, kinds: set[str]) -> Iterator[Sentence]:
    from trtforge.datasets.tables import open_text

    def cells(line: str) -> list[str]:
        return [cell.strip() for cell in line.split("\t")] if "\t" in line.strip() else line.split()

    with open_text(file) as stream:
        top = (line for line in islice(stream, SNIFFED_LINES) if line.strip() and line[0] != "#")
        word, tag = _columns(list(map(cells, top)), kinds, file)
        stream.seek(0)
        rows: list[tuple[int, list[str]]] = []
        for number, line in enumerate(_and_a_blank(stream), 1):
            row = cells(line)
            has_tag = tag is not None and len(row) > tag and _is_tag(row[tag], kinds)
            is_remark = line.startswith("#") and not (has_tag and word == 0 and "=" not in row)
            if any(row) and not (is_remark or line.startswith("-DOCSTART-")):
                if len(row) <= word or (tag is not None and not has_tag):
                    raise TrtforgeError(
                        f'{file}, line {number}: "{line.strip()[:80]}" is not a word with its tag.',
                        "Give it the columns of the other lines, with a tag such as O or B-PER.",
                    )
                rows.append((number, row))
            elif rows and not any(row):
                tags = None if tag is None else [each[tag] for _, each in rows]
                yield rows[0][0], [each[word] for _, each in rows], tags, None
                rows = []


def _and_a_blank(lines: Iterable[str]) -> Iterator[str]:
    yield from lines
    yield ""


def _is_tag(text: str, kinds: set[str]) -> bool:
    return text.upper() == "O" or text in kinds or TAG.fullmatch(text) is not None


def _columns(rows: list[list[str]], kinds: set[str], file: Path) -> tuple[int, int | None]:
    """Which hold the word and the tag. Of several with tags, the one with the model's own."""
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 1
    columns = [[row[at] for row in rows if len(row) > at] for at in range(width)]
    word = int(width > 1 and all(re.fullmatch(r"[\d.-]+", cell) for cell in columns[0]))
    folded = {kind.casefold() for kind in kinds}
    tagged = {
        at: sum(_parts(cell)[1].casefold() in folded for cell in column)
        for at, column in enumerate(columns)
        if at > word and 2 * sum(_is_tag(cell, kinds) for cell in column) > len(column)
    }
    if not tagged and (width > word + 1 or all("," in row[0] for row in rows)):
        raise TrtforgeError(
            f"no column of {file} holds tags such as O and B-PER.",
            "Give a word and its tag on each line, parted by a tab or a space, with an empty line "
            "after each sentence. Or give a .jsonl file with `tokens` and `tags`.",
        )
    return word, max(tagged, key=tagged.__getitem__, default=None)


TASK = TokenClassification
