"""One number or several for each item, judged by their mean absolute error."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Arrays
from trtforge.tasks.item import Note, Window
from trtforge.tasks.one_output import OneOutput
from trtforge.tasks.task import Answer, Scale


class Regression(OneOutput):
    """An answer is a float, or a list of floats for several targets. So is a label."""

    scales = {"mae": Scale(None, lower_is_better=True, is_fraction=False)}
    decides, decides_classes = "", False
    label_headings = ("targets", "y", "score", "value", "rating")
    output_words = ("logit", "pred")
    likely_settings = ("the units of the labels", "the order of the inputs and of the targets")

    def parse_labels(self, written: Collection[str], outputs: Arrays, note: Note) -> dict[str, Any]:
        """A number for each of the model's targets."""
        from trtforge.tasks.readers.numbers import numbers_in

        count, labels = self.find_output(outputs), dict[str, Any]()
        for label, values in numbers_in(written).items():
            if len(values) != count:
                raise TrtforgeError(
                    f"the label {label[:80]} has {len(values)} values, and the model {count}.",
                    "Give each item a list of them, or a column for each target with the "
                    "columns' names under `classes`. Or set `labels: none`.",
                )
            labels[label] = values if count > 1 else values[0]
        return labels

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """The model's own values."""
        values = self.values(outputs[0]).tolist()
        return values if len(values) > 1 else values[0]

    def tally(self, answer: Answer, label: Any) -> Any:
        """Each target's absolute error, and its label."""
        truth = np.ravel(label)
        return np.array([abs(np.ravel(answer) - truth), truth])

    def score(self, tallies: Any) -> dict[str, float]:
        """Over all items and targets, in the labels' units."""
        return {"mae": float(tallies[:, 0].mean())}

    def disagreement(self, tallies: Any) -> float | None:
        """An error in the labels' units is no share. The limits on the output's errors judge it."""
        return None

    def skill(self, tallies: Any) -> float | None:
        """Against a model that always gives each target's median."""
        errors, truths = tallies[:, 0], tallies[:, 1]
        spread = abs(truths - np.median(truths, 0)).mean()
        return 1 - errors.mean() / spread if spread else None

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The values."""
        return " ".join(f"{value:.6g}" for value in np.ravel(answers[0]))
