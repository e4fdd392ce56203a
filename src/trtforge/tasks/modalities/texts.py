"""A text, or a pair of texts, to a model's inputs: cut to a length, or in overlapping windows."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.records.preprocessing import MASK, Preprocessing, TextRules
from trtforge.core.tensors import Arrays
from trtforge.tasks.item import Note

LONGEST_TOKEN = 1000  # In characters.
TEXT_HEADINGS = ("text", "sentence", "sentence1", "content", "review", "query", "premise")
PAIR_HEADINGS = ("text_pair", "sentence2", "passage", "hypothesis")
"""What a classifier's or an embedder's two texts may be called, in a table and in a dict."""
SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""What transformers' `clean_up_tokenization_spaces` takes the spaces from, in its order."""
UNSETTLED = re.compile(r" [ 'nvr]*\Z")
"""An end of a text that could still become one of those."""


class NoRoomError(TrtforgeError):
    """A window would hold nothing of its text."""


@dataclass
class Tokens:
    """A tokenized text, or pair of texts, with each token's origin."""

    ids: list[int]
    types: list[int]
    texts: list[int | None]
    """Which text each is from. None for the tokenizer's own marks."""
    offsets: list[tuple[int, int]]
    words: list[int | None]

    def span(self, text: int) -> range:
        """The places of one text's tokens."""
        places = [at for at, own in enumerate(self.texts) if own == text]
        return range(places[0], places[-1] + 1) if places else range(0)

    def keeping(self, text: int, start: int, stop: int) -> "Tokens":
        """With only some of one text's tokens, counted from its first."""
        return self.within(self.span(text), start, stop)

    def within(self, span: range, start: int, stop: int) -> "Tokens":
        """The same for a text whose span is known. It costs only as much as what is kept."""
        kept = span[start:stop]
        pieces = slice(span.start), slice(kept.start, kept.stop), slice(span.stop, None)
        return Tokens(*([x for piece in pieces for x in of[piece]] for of in vars(self).values()))

    def first(self, count: int) -> "Tokens":
        """For a length that is too short even for the tokenizer's own marks."""
        return Tokens(*(each[:count] for each in vars(self).values()))


class TextEncoder:
    """Turns texts into a model's inputs."""

    def __init__(self, preprocessing: Preprocessing, tokenizer_folder: Path) -> None:
        self.preprocessing, self._folder = preprocessing, tokenizer_folder
        self._ahead: dict[str, Any] = {}

    def look_ahead(self, items: Sequence[Any]) -> None:
        """Tokenize the short, single texts among these on every core, for `tokens` to find."""
        texts = [item for item in items if isinstance(item, str) and len(item) < LONGEST_TOKEN]
        texts = [self.rules.prompt + text for text in texts]
        if self.has_file and len(texts) > 1:
            self._ahead = dict(zip(texts, self.tokenizer.encode_batch(texts), strict=True))

    def cut(self, text: str, pair: str | None, most: int, note: Note) -> Tokens:
        """At most so many tokens. Of a pair, the longer text loses its end first."""
        from_start, text = self.rules.truncation_side == "left", self.rules.prompt + text
        most = min(most, self.rules.max_length or most)
        # A tokenizer works through all of a text, at 100 times its size.
        size = LONGEST_TOKEN * (most + 1)
        read = slice(-size, None) if from_start else slice(size)
        text, pair = text[read], pair and pair[read]
        marks = not (self.rules.first_token and text.startswith(self.rules.first_token))
        if not self.has_file:
            return self._cut_by_transformers(text, pair, marks, most, note).first(most)
        tokens = self.tokens(text, pair, marks)
        if not tokens.ids:
            raise TrtforgeError("the text has no tokens, so no answer.", "Leave it out.")
        if len(tokens.ids) <= most:
            return tokens
        note(f"The text was cut to {most} tokens in {{}}.")
        lengths = [len(tokens.span(number)) for number in (0, 1)]
        room, shorter = max(0, most - tokens.texts.count(None)), int(lengths[0] > lengths[1])
        kept = min(lengths[shorter], room // 2)
        for number, count in ((shorter, kept), (1 - shorter, room - kept)):
            start = lengths[number] - count if from_start else 0
            tokens = tokens.keeping(number, start, start + count)
        return tokens.first(most)

    def tokens(self, text: str, pair: str | None = None, marks: bool = True) -> Tokens:
        """All of them, with their places in the text."""
        found = self._ahead.get(text) if marks and pair is None else None
        if found is None:
            found = self.tokenizer.encode(text, pair, add_special_tokens=marks)
        return Tokens(found.ids, found.type_ids, found.sequence_ids, found.offsets, found.word_ids)

    def windows(self, tokens: Tokens, text: int, overlap: int) -> Iterator[tuple[int, Tokens]]:
        """Stretches of one text that fit the model beside the rest, each with its first place."""
        span, most = tokens.span(text), self.preprocessing.sizes[0].max
        length = len(span)
        room = most - (len(tokens.ids) - length)
        if room < 1:
            raise NoRoomError(
                f"a length of {most} leaves no room for the text.",
                "Raise `opt` and `max` in `shapes`.",
            )
        overlap = min(overlap, room // 2)
        for start in range(0, max(1, length - overlap), room - overlap):
            yield start, tokens.within(span, start, start + room)

    def arrays(self, tokens: Tokens, length: int) -> Arrays:
        """Padded to a length."""
        found: dict[str, Any] = {"input_ids": tokens.ids, "token_type_ids": tokens.types, MASK: 1}
        if missing := [name for name in self.preprocessing.inputs if name not in found]:
            raise TrtforgeError(
                f"the tokenizer gives {listed(found)}, but the model also takes {listed(missing)}.",
                "Tokenize in a `module:function` loader.",
            )
        start, arrays = self.start(tokens, length), {}
        for name in self.preprocessing.inputs:
            arrays[name] = array = np.zeros((1, length), np.int64)
            if name == "input_ids" and length > len(tokens.ids) and self._padding:
                array.fill(self._padding)
            array[0, start : start + len(tokens.ids)] = found[name]
        return arrays

    def start(self, tokens: Tokens, length: int) -> int:
        """Where the first token lies in the padded input."""
        return length - len(tokens.ids) if self.rules.padding_side == "left" else 0

    def decoded(self, ids: Sequence[int], is_finished: bool = True) -> str:
        """The text of some tokens. If more may follow, an end that they may change is left out."""
        if self.has_file:
            text = self.tokenizer.decode(list(ids), skip_special_tokens=True)
        else:
            own = {"clean_up_tokenization_spaces": False} if self.rules.cleans_up_spaces else {}
            text = self._from_transformers.decode(list(ids), skip_special_tokens=True, **own)
        if not self.rules.cleans_up_spaces:
            return text
        text = text if is_finished else UNSETTLED.sub("", text)
        for spaced in SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    @cached_property
    def rules(self) -> TextRules:
        """Those of the record. For an older one, the sides in the tokenizer's config."""
        sides = {key: self._config.get(key, "right") for key in ("padding_side", "truncation_side")}
        return self.preprocessing.text or TextRules(**sides)

    @cached_property
    def has_file(self) -> bool:
        """Whether the `tokenizers` library can load it. If not, transformers has to."""
        return (self._folder / "tokenizer.json").exists()

    @cached_property
    def tokenizer(self) -> Any:
        """The model's own, from the `tokenizers` library."""
        with explained("text needs a tokenizer.", "Run: pip install tokenizers"):
            from tokenizers import Tokenizer
        way_out = "This task needs one with a tokenizer.json. Name one under `tokenizer`."
        with explained("cannot load the model's tokenizer.", way_out):
            tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _config(self) -> dict[str, Any]:
        file = self._folder / "tokenizer_config.json"
        return json.loads(file.read_bytes()) if file.exists() else {}

    @cached_property
    def _padding(self) -> int:
        if self.preprocessing.text:
            return self.preprocessing.text.padding_token
        if not self.has_file:
            return self._from_transformers.pad_token_id
        token = self._config.get("pad_token")
        if token is None:
            raise TrtforgeError("the tokenizer has no padding token.", "Save it with one.")
        return self.tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)

    def _cut_by_transformers(
        self, text: str, pair: str | None, marks: bool, most: int, note: Note
    ) -> Tokens:
        options = {"add_special_tokens": marks, "truncation": True, "return_token_type_ids": True}
        whole, found = (
            self._from_transformers(text, pair, max_length=length, **options)
            for length in (most + 1, most)
        )
        if len(whole["input_ids"]) > most:
            note(f"The text was cut to {most} tokens in {{}}.")
        return Tokens(found["input_ids"], found["token_type_ids"], [], [], [])

    @cached_property
    def _from_transformers(self) -> Any:
        with explained(
            "cannot load the model's tokenizer.", "Run: pip install transformers sentencepiece"
        ):
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)


def text_pair(item: Any, first: Sequence[str], second: Sequence[str]) -> tuple[str, str | None]:
    """A text; or two, in a pair or in a dict under one of these names each."""
    texts: Any = item
    if isinstance(item, str):
        texts = item, None
    elif isinstance(item, Mapping):
        texts = [next((item[n] for n in names if n in item), None) for names in (first, second)]
    match texts:
        case [str() as text, str() | None as pair]:
            return text, pair
    raise TrtforgeError(
        f"the model takes text, and was given {repr(item)[:80]}.",
        f'Give a string, a pair of strings, or a dict with "{first[0]}" and "{second[0]}".',
    )
