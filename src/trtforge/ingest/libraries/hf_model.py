"""What every model of transformers shares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtforge.ingest.libraries.answers import Scores
from trtforge.ingest.libraries.library import Library, Request
from trtforge.ingest.sources.hf_loading import load_processor


class Transformers(Library):
    """A model of transformers, with the processor that `loader` loads."""

    package = "transformers"
    loader: str

    def __init__(self, request: Request, model: Any) -> None:
        super().__init__(request)
        self.network = self.placed(model)
        self.processor = load_processor(request.source, self.loader)

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a processor's tensors on the model's device, with floats in its type."""
        model = self.network
        return {
            name: each.to(model.device, model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }

    def classifier(self, task: str, **processors: Any) -> Any:
        """Return a pipeline that labels each class by its number, as names need not differ."""
        from transformers import pipeline

        config = self.network.config
        config.id2label = {number: str(number) for number in range(config.num_labels)}
        return pipeline(task, self.network, device=self.network.device, **processors)

    @staticmethod
    def scores(found: Sequence[Mapping[str, Any]]) -> Scores:
        """Return such a pipeline's answer for all classes, in the order of the classes."""
        ordered = sorted(found, key=lambda each: int(each["label"]))
        return Scores(np.array([each["score"] for each in ordered]))
