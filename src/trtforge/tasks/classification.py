"""One class for each image or text. `evaluate/validate/classes.py` judges it, for arrays too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtforge.core.tensors import Arrays, class_scores
from trtforge.tasks.other import Other
from trtforge.tasks.task import Answer, Scale, softmax

SHOWN = 5


class Classification(Other):
    heads = {"ForImageClassification": ["logits"], "ForSequenceClassification": ["logits"]}
    scales = {"top1": Scale(), "top5": Scale()}
    _found: str | None = None

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The likeliest classes, the best first."""
        return self.decode_many(outputs[:1])[0]

    def decode_many(self, items: Sequence[Arrays]) -> list[Answer]:
        """For several items at once, which costs little more than for one."""
        name = self._found = self.how.outputs.get("scores") or self._found or self._find(items[0])
        scores = np.array([each[name].ravel() for each in items]).astype(np.float64)
        are_chances = (scores.min(1) >= 0) & (abs(scores.sum(1) - 1) < 1e-2)
        scores = np.where(are_chances[:, None], scores, softmax(scores))
        top = min(scores.shape[1], self.how.found.get("top", SHOWN))
        least = np.partition(scores, -top)[:, -top, None]
        rows, near = np.nonzero(~(scores < least))  # With any NaN.
        firsts = np.searchsorted(rows, np.arange(len(scores)))[:, None]
        best = near[np.lexsort((-scores[rows, near], rows))][firsts + np.arange(top)]
        return [
            [{"label": self.class_name(n), "score": score} for n, score in zip(*own, strict=True)]
            for own in zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        ]

    def _find(self, outputs: Arrays) -> str:
        return class_scores(outputs, len(self.how.classes)) or next(iter(outputs))
