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

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The likeliest classes, the best first."""
        name = class_scores(outputs[0], len(self.how.classes)) or next(iter(outputs[0]))
        scores = outputs[0][name].astype(np.float64).ravel()
        if not (scores.min() >= 0 and abs(scores.sum() - 1) < 1e-2):
            scores = softmax(scores)
        best = np.argsort(-scores, kind="stable")[: self.how.found.get("top", SHOWN)].tolist()
        return [{"label": self.class_name(n), "score": float(scores[n])} for n in best]


TASK = Classification
