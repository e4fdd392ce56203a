"""One class for each image, text or array."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trtforge.core.tensors import Arrays, class_scores
from trtforge.tasks.other import Other
from trtforge.tasks.task import Answer, Scale, softmax

SHOWN = 5


class Classification(Other):
    """An answer is the likeliest classes, each with its probability."""

    has_class_labels, is_raw = True, False
    heads = {"ForImageClassification": ["logits"], "ForSequenceClassification": ["logits"]}
    scales = {"top1": Scale(), "top5": Scale()}
    _found: str | None = None

    @classmethod
    def of_head(cls, name: str, class_count: int, takes_text: bool) -> str:
        """A text model with one class is a ranker."""
        return "ranking" if takes_text and class_count == 1 else name

    @classmethod
    def class_names(cls, labels: Sequence[str]) -> list[list[str]]:
        """ImageNet's labels list their synonyms."""
        return [list(dict.fromkeys([*label.split(", "), label])) for label in labels]

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The likeliest classes, the best first."""
        return self.answers([outputs], [abouts])[0]

    def answers(self, outputs: Sequence[Sequence[Arrays]], abouts: Sequence[Any]) -> list[Any]:
        """Several items cost little more than one."""
        return [
            [{"label": self.class_name(number), "score": score} for number, score in best]
            for best in self._best([own[0] for own in outputs], SHOWN)
        ]

    def printed(self, outputs: Arrays, top: int) -> dict[str, Any]:
        """The best classes with their numbers."""
        if not (
            self.preprocessing.outputs.get("scores")
            or class_scores(outputs, len(self.preprocessing.classes))
        ):
            return super().printed(outputs, top)
        name = self.class_name if self.preprocessing.classes else "class {}".format
        (best,) = self._best([outputs], top)
        return {"top": [{"class": n, "label": name(n), "confidence": score} for n, score in best]}

    def _best(self, items: Sequence[Arrays], top: int) -> list[Iterable[tuple[int, float]]]:
        name = self._found = (
            self.preprocessing.outputs.get("scores") or self._found or self._find(items[0])
        )
        scores = np.array([each[name].ravel() for each in items]).astype(np.float64)
        are_probabilities = (scores.min(1) >= 0) & (abs(scores.sum(1) - 1) < 1e-2)
        scores = np.where(are_probabilities[:, None], scores, softmax(scores))
        top = min(scores.shape[1], top)
        least = np.partition(scores, -top)[:, -top, None]
        rows, near = np.nonzero(~(scores < least))  # With any NaN.
        firsts = np.searchsorted(rows, np.arange(len(scores)))[:, None]
        best = near[np.lexsort((-scores[rows, near], rows))][firsts + np.arange(top)]
        probabilities = np.take_along_axis(scores, best, 1).tolist()
        return list(map(zip, best.tolist(), probabilities))

    def _find(self, outputs: Arrays) -> str:
        return class_scores(outputs, len(self.preprocessing.classes)) or next(iter(outputs))
