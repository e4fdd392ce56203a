"""Text from text, token by token. It is judged by chrF against targets, or else by perplexity."""

import math
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.runtime.drivers.loop.record import IDS, MASK
from trtforge.tasks.data import TaskData
from trtforge.tasks.generated import Generated
from trtforge.tasks.item import Item, Note, Window
from trtforge.tasks.modalities.texts import text_pair
from trtforge.tasks.task import Answer, Scale

COLUMNS = {
    "text": ("text", "prompt", "source", "input"),
    "target": ("target", "reference", "translation", "summary", "completion", "output", "label"),
    "id": ("id",),
}
MAX_NEGATIVE_LOG_LIKELIHOOD = 700  # Past this, perplexity is no float.


class Generation(Generated):
    """An answer is the text that follows a prompt."""

    takes = "text"
    extra, libraries = "text", ("sacrebleu", "tokenizers")
    item_columns = {"text": COLUMNS["text"]}
    scales = {"chrf": Scale(0.01), "perplexity": Scale(None, True, is_fraction=False)}

    @classmethod
    def typed_item(cls, text: str) -> Any:
        """A prompt is never a list."""
        return text

    def encode(self, item: Any, note: Note) -> list[Window]:
        """A prompt. No part of it may be dropped, so one that is too long is refused."""
        text, second = text_pair(item, COLUMNS["text"], ["text_pair"])
        most = self.preprocessing.sizes[0].max
        ids = self.texts.cut(text, None, most + 1, lambda _: None).ids
        if second or not text or not ids:
            raise TrtforgeError("a prompt is one text, and is not empty.")
        if len(ids) > most:
            raise TrtforgeError(
                f"the prompt has more than the {most} tokens that the model was built for.",
                "Shorten it, or raise `shapes: {prompt: ...}` in params.yaml.",
            )
        own = slice(len(ids)) if self.metadata.has_encoder else slice(most - len(ids), None)
        arrays = {name: np.zeros((1, most), np.int64) for name in (IDS, MASK)}
        arrays[IDS][0, own], arrays[MASK][0, own] = ids, 1
        return [Window(arrays)]

    def read(self, data: TaskData) -> Iterator[Item]:
        """A table with a row for each prompt, or a text file with a line for each."""
        from trtforge.tasks.readers.tables import SUFFIXES, read_lines, read_rows

        if "end_tokens" not in self.preprocessing.metadata:
            raise TrtforgeError(
                "the task is generation, and the model has no loop.",
                "Give the model as `source: hf:...`. For a single step, set `task: other`.",
            )
        self.name_outputs()
        file = data.file(".txt", *SUFFIXES)
        is_plain = file.suffix.lower() == ".txt"
        for line, row in read_lines(file) if is_plain else read_rows(file, COLUMNS, data.unused):
            has_target = data.labelled and row.get("target", "").strip()
            label = row["target"] if has_target else None
            place = f"line {line} of {file}"
            yield Item(row["text"], row["text"][:200], place, label, row.get("id") or line)

    def tally(self, answer: Answer, label: Any) -> Any:
        """Against a target, sacreBLEU's counts of character n-grams."""
        counts: list[list[int]] = [[]]
        if isinstance(label, str):
            text, target = (unicodedata.normalize("NFC", each) for each in (answer.text, label))
            counts = self._chrf._extract_corpus_statistics([text], [[target]])
        return np.array([*self.steps(answer, label), *counts[0]], float)

    def score(self, tallies: Any) -> dict[str, float]:
        """Over all items together. Perplexity is that of the reference's answers."""
        _, count, negative_log_likelihood, *counts = tallies.sum(0).tolist()
        if counts:
            return {"chrf": self._chrf._compute_score_from_stats(counts).score / 100}
        return {
            "perplexity": math.exp(
                min(negative_log_likelihood / count, MAX_NEGATIVE_LOG_LIKELIHOOD)
            )
        }

    @cached_property
    def _chrf(self) -> Any:
        from sacrebleu.metrics import CHRF

        return CHRF()
