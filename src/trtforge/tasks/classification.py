"""One class for each image, text, audio clip, array or row of a table."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from trtforge.core.tensors import Array, Arrays, class_scores
from trtforge.tasks.activation import SUM_ERROR, ScoreMetadata, ScoreOptions, are_logits
from trtforge.tasks.other import Other
from trtforge.tasks.task import Answer, Scale, above_chance, softmax

SHOWN = 5


class Classification(Other):
    """An answer is the likeliest classes, each with its probability."""

    has_class_labels, is_raw, has_scored_entries = True, False, True
    heads = dict.fromkeys(
        ("ForImageClassification", "ForSequenceClassification", "ForAudioClassification"),
        ("logits",),
    )
    head_metadata = {"logits": True}
    Options, Metadata = ScoreOptions, ScoreMetadata
    options: ScoreOptions
    metadata: ScoreMetadata
    scales = {"top1": Scale(), "top5": Scale()}
    _found: str | None = None

    @classmethod
    def of_head(cls, name: str, config: Any, main_input: str) -> str:
        """By the activation that transformers' pipeline applies: none, a sigmoid or a softmax.

        A text model with one logit and no `problem_type` is a ranker.
        """
        problem, has_one_logit = getattr(config, "problem_type", None), config.num_labels == 1
        if problem == "regression":
            return "regression"
        if has_one_logit and main_input == "input_ids" and problem is None:
            return "ranking"
        # The pipeline for audio makes no exception for one logit.
        is_binary = has_one_logit and main_input in ("input_ids", "pixel_values")
        is_multi_label = problem == "multi_label_classification" or is_binary
        return "multi-label-classification" if is_multi_label else name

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

    def printed(self, outputs: Arrays, top: int, min_score: float | None) -> dict[str, Any]:
        """The best classes with their numbers."""
        if not (
            self.preprocessing.outputs.get("scores")
            or class_scores(outputs, len(self.preprocessing.classes))
        ):
            return super().printed(outputs, top, min_score)
        name = self.class_name if self.preprocessing.classes else "class {}".format
        (best,) = self._best([outputs], top)
        kept = ((number, score) for number, score in best if not score < (min_score or 0))
        return {"top": [{"class": n, "label": name(n), "confidence": score} for n, score in kept]}

    def inspect(self, outputs: Iterator[Arrays]) -> None:
        """Decide whether the scores need a softmax. No model runs if that is known already."""
        self.metadata.logits = are_logits(
            self.options, self.metadata.logits, self._all_scores(outputs), compete=True
        )

    def tally_outputs(self, outputs: Sequence[Arrays], abouts: Sequence[Any], label: Any) -> Any:
        """The top class, the true one, and how many there are."""
        scores = self._scores(outputs[0])
        return np.array([scores.argmax(), label, scores.size])

    def score(self, tallies: Any) -> dict[str, float]:
        """Top-1 accuracy."""
        return {"top1": float(np.mean(tallies[:, 0] == tallies[:, 1]))}

    def skill(self, tallies: Any) -> float | None:
        """Cohen's kappa: against a model that gives each class as often, at random."""
        given, true, counts = tallies.T
        classes, occurrences = np.unique(true, return_counts=True)
        matches = occurrences[np.searchsorted(classes, given[np.isin(given, classes)])].sum()
        chance = matches / len(true) ** 2 if len(classes) > 1 else 1 / counts[0]
        return above_chance(self.score(tallies)["top1"], chance)

    def _all_scores(self, outputs: Iterator[Arrays]) -> Iterator[Array]:
        """Nothing for a model with no class scores, which the reference stage refuses."""
        first = next(outputs)
        if class_scores(first, len(self.preprocessing.classes)):
            yield from map(self._scores, chain([first], outputs))

    def _scores(self, outputs: Arrays) -> Array:
        name = self._found = (
            self.preprocessing.outputs.get("scores") or self._found or self._find(outputs)
        )
        return outputs[name].ravel()

    def _best(self, items: Sequence[Arrays], top: int) -> list[Iterable[tuple[int, float]]]:
        scores = np.array([self._scores(each) for each in items]).astype(np.float64)
        if self.metadata.logits is None:  # A bundle of an earlier release judges each row.
            are_probabilities = (scores.min(1) >= 0) & (abs(scores.sum(1) - 1) < SUM_ERROR)
            scores = np.where(are_probabilities[:, None], scores, softmax(scores))
        elif self.metadata.logits:
            scores = softmax(scores)
        top = min(scores.shape[1], top)
        least = np.partition(scores, -top)[:, -top, None]
        rows, near = np.nonzero(~(scores < least))  # With any NaN.
        firsts = np.searchsorted(rows, np.arange(len(scores)))[:, None]
        best = near[np.lexsort((-scores[rows, near], rows))][firsts + np.arange(top)]
        probabilities = np.take_along_axis(scores, best, 1).tolist()
        return list(map(zip, best.tolist(), probabilities))

    def _find(self, outputs: Arrays) -> str:
        return class_scores(outputs, len(self.preprocessing.classes)) or next(iter(outputs))
