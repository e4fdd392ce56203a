"""What the tasks whose answers come from a loop have in common."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Array, Arrays
from trtforge.runtime.drivers.loop.record import CHOICES, LOGITS, TOKENS, answer_length
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.item import Window
from trtforge.tasks.modalities.texts import TextEncoder
from trtforge.tasks.task import Answer, Task, TaskMetadata, Used

BANDS = 4
# No rounding makes an engine pass over a token that its own logits prefer by this much.
CLEAR_LEAD = 0.5


@dataclass
class Written:
    """An answer. Each list has an entry for each of the item's windows."""

    text: str
    tokens: list[Array]
    choices: list[Array]
    """In validation: what each step chose, after the reference's tokens."""
    probabilities: list[Array]
    """In validation: the logs of those tokens' probabilities."""


class LoopMetadata(TaskMetadata):
    """What the source of a model that generates knows of it."""

    end_tokens: list[int] = []
    has_encoder: bool = False
    penalises: bool = False
    """Whether a repetition penalty changes the logits before a token is chosen."""
    window: int = 0
    """For speech: how many samples of audio the encoder takes at a time."""
    hop: int | None = None
    """For speech: the samples between two frames, where trtforge computes the spectrogram."""


class Generated(Task):
    """A subclass gives `encode`, `read`, and the scores of a text against its label."""

    Metadata = LoopMetadata
    metadata: LoopMetadata
    decides, decides_classes = "the tokens", True

    @cached_property
    def texts(self) -> TextEncoder:
        """The tokenizer."""
        return TextEncoder(self.preprocessing, self.folder)

    def text_of(self, tokens: Sequence[int], is_finished: bool = True) -> str:
        """Without the tokenizer's own marks, or an end that further tokens may change."""
        return self.texts.decoded(tokens, is_finished)

    def join(self, texts: Sequence[str]) -> str:
        """An item's text, from those of its windows."""
        return "".join(texts)

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Up to the token that ends it."""
        rows = (found[TOKENS][0] for found in outputs)
        tokens = [row[: answer_length(row, self.metadata.end_tokens)] for row in rows]
        fed = [found for found in outputs if LOGITS in found]
        return Written(
            self.join([self.text_of(row[row >= 0].tolist()) for row in tokens]),
            tokens,
            [found[CHOICES][0] for found in fed],
            [found[LOGITS][0, :, 0].copy() for found in fed],
        )

    def plain(self, answer: Answer) -> Any:
        """Its text."""
        return {"text": answer.text}

    def name_outputs(self) -> None:
        """For `read` to call."""
        if getattr(self.options, "output", None):
            raise TrtforgeError(
                "postprocess.output has no effect on a model that generates.", "Remove it."
            )
        self.preprocessing.outputs |= {name: name for name in (TOKENS, LOGITS, CHOICES)}

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Every step's logits, in bands, so that good steps cannot hide a few bad ones."""
        count = expected[LOGITS].shape[1]
        edges = sorted({0, 1, *(count * n // BANDS for n in range(BANDS)), count - 1, count})
        return {
            f"{LOGITS}#{f'steps {a + 1} to {b}' if b - a > 1 else f'step {b}'}": (
                actual[LOGITS][:, a:b],
                expected[LOGITS][:, a:b],
            )
            for a, b in pairwise(edges)
        }

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """The token that each step chooses, after the reference's tokens."""
        steps = zip(*map(self._steps, windows), strict=True)
        theirs, ours, expected, actual = map(np.concatenate, steps)
        buckets = 1 + ours % (expected.shape[1] - 1)
        gaps, own_gaps = (
            logs[:, 0] - logs[np.arange(len(ours)), buckets] for logs in (expected, actual)
        )
        # Only the best logit of each bucket is kept, so a gap within one bucket is not known.
        gaps = np.where(
            (gaps >= 0) & (buckets != 1 + theirs % (expected.shape[1] - 1)), gaps, np.nan
        )
        gaps = np.where(own_gaps > CLEAR_LEAD, np.inf, gaps)
        if self.metadata.penalises:  # A penalty chooses by other scores than the logits.
            gaps = np.full(len(ours), np.nan)
        return Decisions(theirs, ours, gaps, expected[:, 1:])

    def class_name(self, number: int) -> str:
        """A token's number, and never its text, which may be a sample's."""
        return f"{number} (the end token)" if number in self.metadata.end_tokens else str(number)

    def _steps(self, window: Compared) -> list[Array]:
        """Up to the end of the reference's answer: its choices, the engine's, and their logits."""
        count = answer_length(window.expected[CHOICES][0], self.metadata.end_tokens)
        sides = window.expected, window.actual
        return [side[name][0, :count] for name in (CHOICES, LOGITS) for side in sides]

    def as_labels(self, answers: Callable[[], Iterable[Answer]]) -> Iterable[Any]:
        """Whole, with their tokens."""
        return answers()

    def steps(self, answer: Written, label: Any) -> list[float]:
        """Against a reference's answer: the steps that chose alike, all steps, and their surprise.

        One changed token changes all that follow, so each step counts as if it had come after the
        reference's tokens.
        """
        if not isinstance(label, Written):
            return [0, 0, 0]
        same = count = negative_log_likelihood = 0.0
        windows = zip(label.tokens, answer.choices, answer.probabilities, strict=True)
        for wanted, choices, probabilities in windows:
            same += np.sum(choices[: len(wanted)] == wanted)
            count, negative_log_likelihood = (
                count + len(wanted),
                negative_log_likelihood - float(probabilities[: len(wanted)].sum()),
            )
        return [same, count, negative_log_likelihood]

    def disagreement(self, tallies: Any) -> float | None:
        """The share of steps that chose another token. A tally starts with what `steps` gives."""
        same, count = tallies.sum(0)[:2]
        return 1 - same / count

    @property
    def agreement_by(self) -> str:
        """Not by a score."""
        return "their tokens"

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> str:
        """The text."""
        return answers[0].text
