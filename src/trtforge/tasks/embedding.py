"""A vector for each image or text. Validation adds a limit on its cosine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtforge.core.tensors import Arrays, is_float
from trtforge.tasks.other import Other
from trtforge.tasks.task import Answer


class Embedding(Other):
    """An answer is a list of floats."""

    is_vector, is_raw = True, False
    heads = {"ForMaskedLM": ["embedding"], "Model": ["embedding"]}

    @classmethod
    def class_names(cls, labels: Sequence[str]) -> list[list[str]]:
        """It has no classes."""
        return []

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The float output with the fewest axes, which is the pooled one where there are two."""
        pooled = min(outputs[0].values(), key=lambda array: (not is_float(array.dtype), array.ndim))
        return pooled.astype(np.float32, copy=False).ravel().tolist()
