"""A vector for each image or text. Validation adds a limit on its cosine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtforge.items.task import Answer
from trtforge.tasks.other import Other
from trtforge.tensors import Arrays, is_float


class Embedding(Other):
    heads = {"ForMaskedLM": ["embedding"], "Model": ["embedding"]}

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The float output with the fewest axes, which is the pooled one where there are two."""
        floats = [array for array in outputs[0].values() if is_float(array.dtype)]
        return min(floats or outputs[0].values(), key=np.ndim).astype(np.float32).ravel().tolist()


TASK = Embedding
