"""A model in timm, with the transform that timm makes for it."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.data import create_transform, resolve_model_data_config

from trtforge.ingest.libraries.answers import Expected, Scores, Vector
from trtforge.ingest.libraries.images import ImageLibrary
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources.from_timm import load_timm


class Timm(ImageLibrary):
    """A classifier, or a backbone with no head."""

    package = "timm"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.network = self.placed(load_timm(request.source).eval())
        config = resolve_model_data_config(self.network)
        self._transform = create_transform(**config)
        self.mode = "L" if config["input_size"][0] == 1 else "RGB"

    def run(self, items: Sequence[Any]) -> object:
        """The five best classes of each image, or its vector."""
        outputs, count = self._outputs(items), min(5, self.network.num_classes)
        return [each.tolist() for each in (outputs.softmax(-1).topk(count) if count else outputs)]

    def answer(self, item: Any) -> Expected:
        """The probability of each class, or the vector."""
        (output,) = self._outputs([item])
        is_classifier = self.network.num_classes > 0
        return Scores(output.softmax(-1).numpy()) if is_classifier else Vector(output.numpy())

    def _outputs(self, items: Sequence[Any]) -> Any:
        batch = torch.stack([self._transform(self.image(item)) for item in items])
        return self.network(batch.to(next(self.network.parameters())))
