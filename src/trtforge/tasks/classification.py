"""One class for each image or text. `validate/classes.py` judges it, for arrays too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtforge.items.task import Answer, Scale, softmax
from trtforge.tasks.other import Other
from trtforge.tensors import Arrays, class_scores

SHOWN = 5


class Classification(Other):
    heads = {"ForImageClassification": ["logits"], "ForSequenceClassification": ["logits"]}
    scales = {"top1": Scale(), "top5": Scale()}
    _found: str | None = None

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The likeliest classes, the best first."""
        name = self._found = self.how.outputs.get("scores") or self._found or self._find(outputs[0])
        scores = outputs[0][name].astype(np.float64).ravel()
        if not (scores.min() >= 0 and abs(scores.sum() - 1) < 1e-2):
            scores = softmax(scores)
        top = min(len(scores), self.how.found.get("top", SHOWN))
        near = np.flatnonzero(~(scores < np.partition(scores, -top)[-top]))  # With any NaN.
        best = near[np.argsort(-scores[near], kind="stable")][:top].tolist()
        return [{"label": self.class_name(n), "score": float(scores[n])} for n in best]

    def _find(self, outputs: Arrays) -> str:
        return class_scores(outputs, len(self.how.classes)) or next(iter(outputs))


TASK = Classification
