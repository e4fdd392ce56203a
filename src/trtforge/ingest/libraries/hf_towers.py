"""Two-tower models in transformers, such as CLIP."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtforge.ingest.libraries.answers import ClassName, Difference, Expected, Vector
from trtforge.ingest.libraries.hf_images import ImageModel
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources.hf_heads import pads_to_full_length
from trtforge.ingest.sources.hf_loading import load_processor
from trtforge.tasks.item import Captioned

SHOWN_CHARACTERS = 60


@dataclass
class Vectors(Expected):
    """The embeddings of an image and of a text."""

    image: Vector
    text: Vector
    caption: str

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """Name the tower that answers otherwise."""
        if found := self.image.difference(ours["image"], class_name):
            return found._replace(step="the image tower")
        if found := self.text.difference(ours["text"], class_name):
            said = f"{found.ours} for {self.caption[:SHOWN_CHARACTERS]!r}"
            return found._replace(step="the text tower, or its tokens", ours=said)
        return None


class TwoTowers(ImageModel):
    """The whole model, on inputs as the pipeline `zero-shot-image-classification` makes them."""

    remark = "Each item is an image with a text, and both of their vectors were compared."

    def __init__(self, request: Request, model: Any) -> None:
        super().__init__(request, model)
        self._tokenizer = load_processor(request.source, "AutoTokenizer")
        self._length, self._made_up = request.info.size_limits["sequence"], 0

    def adapt(self, item: Any) -> dict[str, Any]:
        """An image that has no text gets a made-up one: odd, too long and short, by turns."""
        if isinstance(item, Captioned):
            return {"image": item.image, "text": item.text}
        if isinstance(item, dict):
            return item
        odd = (
            "  A CAF\N{LATIN CAPITAL LETTER E WITH ACUTE}, isn't it?\n\t\u6771\u4eac \U0001f642 3 "
        )
        texts, self._made_up = (odd, "one two three " * self._length, "a"), self._made_up + 1
        return {"image": item, "text": texts[self._made_up % len(texts)]}

    def run(self, items: Sequence[Any]) -> Any:
        """The vectors of each image and of each text."""
        pairs = list(map(self.adapt, items))
        tokens = self._tokenizer(
            [each["text"] for each in pairs],
            padding="max_length" if pads_to_full_length(self.network) else len(pairs) > 1,
            truncation=True,
            max_length=self._length,
            return_tensors="pt",
        )
        taken = inspect.signature(self.network.forward).parameters
        inputs = {name: each for name, each in tokens.items() if name in taken}
        inputs |= self.processor([self.image(each["image"]) for each in pairs], return_tensors="pt")
        outputs = self.network(**self.on_device(inputs))
        return outputs.image_embeds.cpu().numpy(), outputs.text_embeds.cpu().numpy()

    def answer(self, item: Any) -> Expected:
        """Both vectors."""
        pair = self.adapt(item)
        image, text = self.run([pair])
        return Vectors(Vector(image), Vector(text), pair["text"])
