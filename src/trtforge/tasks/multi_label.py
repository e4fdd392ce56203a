"""Any number of classes for each item, each with a probability of its own."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from trtforge.core.tensors import Arrays
from trtforge.tasks.activation import ScoreMetadata, ScoreOptions, are_logits
from trtforge.tasks.decisions import NOTHING, Compared, Decisions
from trtforge.tasks.item import Note, Window
from trtforge.tasks.one_output import OneOutput
from trtforge.tasks.task import Answer, OutputOptions, Scale, above_chance, sigmoid

PRESENT = 0.5
"""A class counts as given where its probability is over this."""


class MultiLabelOptions(OutputOptions, ScoreOptions):
    """Which output holds the scores, and what they are."""


class MultiLabelClassification(OneOutput):
    """An answer is an array with each class's probability. A label lists class numbers."""

    Options, Metadata = MultiLabelOptions, ScoreMetadata
    options: MultiLabelOptions
    metadata: ScoreMetadata
    scales = {"f1": Scale(0.01)}
    decides = "the labels"
    has_scored_entries = empty_label_is_a_label = True
    label_headings = ("tags", "classes", "categories")
    output_words = ("logit", "prob", "score")
    likely_settings = ("classes", "postprocess.scores")

    def inspect(self, outputs: Iterator[Arrays]) -> None:
        """Find the output, and whether it needs a sigmoid."""
        self.find_output(first := next(outputs))
        scores = map(self.values, chain([first], outputs))
        self.metadata.logits = are_logits(self.options, self.metadata.logits, scores, False)

    def parse_labels(self, written: Collection[str], outputs: Arrays, note: Note) -> dict[str, Any]:
        """Names, numbers or a 0 or 1 for each class, to class numbers."""
        from trtforge.tasks.readers.label_sets import read_label_sets

        count = self.find_output(outputs)
        labels, names = read_label_sets(written, self.preprocessing.classes, count, note)
        self.preprocessing.classes = names
        return labels

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Each class's probability, by its own sigmoid."""
        scores = self.values(outputs[0])
        return sigmoid(scores) if self.metadata.logits else scores

    def plain(self, answer: Answer) -> Any:
        """Every class, by falling score."""
        order = np.argsort(-answer, kind="stable")
        return [
            {"label": self.class_name(number), "score": score}
            for number, score in zip(order.tolist(), answer[order].tolist(), strict=True)
        ]

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """Whether each class is given."""
        level = 0 if self.metadata.logits else PRESENT
        ours, theirs = (self.values(side) - level for side in windows[0][:2])
        expected, actual = (np.where(s > 0, np.arange(len(s)), NOTHING) for s in (theirs, ours))
        scores = theirs if self.metadata.logits else None
        return Decisions(expected, actual, abs(theirs), scores, None)

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """The classes that the reference gives."""
        return (np.flatnonzero(answer > PRESENT).tolist() for answer in answers())

    def tally(self, answer: Answer, label: Any) -> Any:
        """How many classes are both given and true, are given, are true, and exist."""
        given = answer > PRESENT
        return np.array([given[label].sum(), given.sum(), len(label), len(given)])

    def score(self, tallies: Any) -> dict[str, float]:
        """Micro-averaged F1, over every pair of an item and a class."""
        both, given, true, _ = tallies.sum(0)
        return {"f1": 2 * both / (given + true)} if given + true else {}

    def skill(self, tallies: Any) -> float | None:
        """Against a model that gives as many classes, at random."""
        both, given, true, pairs = tallies.sum(0).astype(float)
        if not true:
            return None
        lucky = given * true / pairs if true < pairs else 0
        return above_chance(2 * both / (given + true), 2 * lucky / (given + true))

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The classes that are given."""
        given = np.flatnonzero(answers[0] > PRESENT).tolist()
        return " ".join(map(self.class_name, given)) or "(none)"
