"""A vector for each image or text. Validation adds a limit on its cosine."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from trtforge.core.tensors import Arrays, is_float
from trtforge.tasks.item import Note, Window
from trtforge.tasks.other import Other
from trtforge.tasks.task import Answer
from trtforge.tasks.towers import Towers


class Embedding(Other):
    """An answer is a list of floats."""

    is_vector, is_raw = True, False
    heads = {"ForMaskedLM": ["embedding"], "Model": ["embedding"]}

    @classmethod
    def class_names(cls, labels: Sequence[str]) -> list[list[str]]:
        """It has no classes."""
        return []

    def encode(self, item: Any, note: Note) -> list[Window]:
        """The item of a two-tower model says whether it is an image or a text."""
        return [self._towers.window(item, note)] if self._towers else super().encode(item, note)

    def look_ahead(self, items: Sequence[Any]) -> None:
        """Texts are tokenized together."""
        if self._towers:
            self._towers.look_ahead(items)
        else:
            super().look_ahead(items)

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The float output with the fewest axes, which is the pooled one where there are two."""
        if self._towers:
            return self._towers.vectors(outputs[0])
        pooled = min(outputs[0].values(), key=lambda array: (not is_float(array.dtype), array.ndim))
        return pooled.astype(np.float32, copy=False).ravel().tolist()

    def plain(self, answer: Answer) -> Any:
        """It is plain already."""
        return answer

    @cached_property
    def _towers(self) -> Towers | None:
        texts = self.preprocessing.paired
        return Towers(self.preprocessing, texts, self.folder) if texts else None
