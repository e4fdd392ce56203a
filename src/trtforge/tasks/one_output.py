"""What the tasks share whose answer is read from one vector of floats for each item."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.other import Other
from trtforge.tasks.task import OutputOptions, by_name, only_output


class OneOutput(Other):
    """A task with labels and scores of its own, on any images, texts, audio, arrays or tables."""

    is_raw, parses_labels = False, True
    Options = OutputOptions
    options: OutputOptions
    output_words: Sequence[str] = ()
    """Words that the output's name is likely to hold, the likeliest first."""

    def values(self, outputs: Arrays) -> Array:
        """One item's vector."""
        return self.output("scores", outputs).ravel().astype(np.float64)

    def inspect(self, outputs: Iterator[Arrays]) -> None:
        """Find the output."""
        self.find_output(next(outputs))

    def find_output(self, outputs: Arrays) -> int:
        """Record which output holds the answer, and return how many values it has."""
        names, wanted = self.preprocessing.classes, self.options.output
        vectors = [n for n, a in outputs.items() if is_float(a.dtype) and np.squeeze(a).ndim <= 1]
        if wanted and wanted not in vectors:
            raise self.misfit(f'postprocess.output, "{wanted}", is no vector of floats', outputs)
        if not vectors:
            raise self.misfit("no output is one vector of floats for an item", outputs)
        fitting = [wanted] if wanted else vectors
        fitting = [name for name in fitting if not names or outputs[name].size == len(names)]
        if not fitting:
            raise self.misfit(f"`classes` has {len(names)} names", outputs)
        name = self.preprocessing.outputs["scores"] = only_output(
            by_name(fitting, self.output_words)
        )
        return outputs[name].size

    def printed(self, outputs: Arrays, top: int, min_score: float | None) -> dict[str, Any]:
        """The whole answer, as `Predictor` gives it."""
        return {"answer": self.answers_from([[outputs]], [[None]], min_score)[0]}
