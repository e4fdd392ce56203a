"""CTC text recognisers in transformers."""

from collections.abc import Sequence
from typing import Any

from trtforge.ingest.libraries.answers import Expected, Text
from trtforge.ingest.libraries.hf_images import ImageModel
from trtforge.tasks.text_recognition.alphabet import in_reading_order

TIE = 1e-4
"""A frame whose best probability leads by less than this share of it may fall either way."""


class LineReader(ImageModel):
    """The processor's own texts."""

    def run(self, items: Sequence[Any]) -> object:
        """The text of each line."""
        return self.processor.post_process_text_recognition(self.outputs(items)[0])

    def answer(self, item: Any) -> Expected:
        """The library leaves a text in the order of its frames."""
        outputs, _ = self.outputs([item])
        (found,) = self.processor.post_process_text_recognition(outputs)
        best, second = outputs.last_hidden_state[0].topk(2).values.T
        has_tie = bool((best - second < TIE * best).any())
        return Text(in_reading_order(found["text"]), before_tie="" if has_tie else None)
