"""A model whose outputs mean nothing to trtforge. The answer is those outputs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from trtforge.core.tensors import Arrays, portable
from trtforge.tasks.item import Note, Window
from trtforge.tasks.modalities.audio import AudioEncoder
from trtforge.tasks.modalities.texts import PAIR_HEADINGS, TEXT_HEADINGS, TextEncoder, text_pair
from trtforge.tasks.task import Answer, Task


class Other(Task):
    """Takes an image, a text or audio, whichever its data was."""

    is_raw = resizes_whole_image = True

    def encode(self, item: Any, note: Note) -> list[Window]:
        """A text or an audio clip is cut to the longest length that the model takes."""
        if self.preprocessing.kind == "image":
            from trtforge.tasks.modalities.image_files import open_image

            return [self._encoder.window(open_image(item, note), note)]
        if self.preprocessing.kind == "audio":
            return [self._encoder.clip(item, note)]
        text, pair = text_pair(item, TEXT_HEADINGS, PAIR_HEADINGS)
        tokens = self._encoder.cut(text, pair or None, self.preprocessing.sizes[0].max, note)
        # Validation pads these texts to `opt`, which matters to a model that has no mask.
        is_exact = self.preprocessing.mask or not self._encoder.rules.pads
        least = 0 if is_exact else self.preprocessing.sizes[0].opt
        length = max(least, self.preprocessing.padded_length(len(tokens.ids)))
        return [Window(self._encoder.arrays(tokens, length))]

    def look_ahead(self, items: Sequence[Any]) -> None:
        """Texts are tokenized together."""
        if self.preprocessing.kind == "text":
            self._encoder.look_ahead(items)

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Each output, by its name."""
        return outputs[0]

    def plain(self, answer: Answer) -> Any:
        """Arrays as lists."""
        if isinstance(answer, Mapping):
            return {name: portable(array).tolist() for name, array in answer.items()}
        return answer

    def printed(self, outputs: Arrays, top: int, min_score: float | None) -> dict[str, Any]:
        """What `trtforge predict` shows of an item's outputs. `top` is how many classes."""
        return {"outputs": Other.plain(self, outputs)}

    @cached_property
    def _encoder(self) -> Any:
        if self.preprocessing.kind == "image":
            from trtforge.tasks.modalities.images import ImageEncoder

            return ImageEncoder(self.preprocessing, self.folder)
        if self.preprocessing.kind == "audio":
            return AudioEncoder(self.preprocessing, self.folder)
        return TextEncoder(self.preprocessing, self.folder)
