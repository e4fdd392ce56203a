"""Audio models in transformers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from trtforge.core.tensors import Array
from trtforge.ingest.libraries.answers import TIE, Expected, Text
from trtforge.ingest.libraries.hf_model import Transformers
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources.hf_loading import load_processor
from trtforge.tasks.modalities.audio import open_audio


class AudioModel(Transformers):
    """Takes the samples that a bundle decodes, since the library's own decoder needs FFmpeg."""

    loader = "AutoFeatureExtractor"
    most_answers = 6

    def waves(self, items: Sequence[Any]) -> list[Array]:
        """Return raw items as one channel each, at the model's rate."""
        return [open_audio(item, self.processor.sampling_rate, lambda _: None) for item in items]

    def features(self, items: Sequence[Any], **options: Any) -> dict[str, Any]:
        """Return the model's inputs for raw items."""
        options |= {"sampling_rate": self.processor.sampling_rate, "return_tensors": "pt"}
        return self.on_device(self.processor(self.waves(items), **options))


class Classifier(AudioModel):
    """The pipeline `audio-classification`."""

    @cached_property
    def _pipeline(self) -> Any:
        return self.classifier("audio-classification", feature_extractor=self.processor)

    def run(self, items: Sequence[Any]) -> object:
        """The best classes of each clip."""
        return self._pipeline(self.waves(items), batch_size=len(items))

    def answer(self, item: Any) -> Expected:
        """The score of every class."""
        (wave,) = self.waves([item])
        return self.scores(self._pipeline(wave, top_k=self.network.config.num_labels))


class Transcriber(AudioModel):
    """Greedy CTC, decoded by the model's tokenizer."""

    def __init__(self, request: Request, model: Any) -> None:
        super().__init__(request, model)
        self._tokenizer = load_processor(request.source, "AutoTokenizer")
        if request.classes:  # The user has respelled the vocabulary.
            self.most_answers = 0

    def run(self, items: Sequence[Any]) -> object:
        """The transcript of each clip."""
        logits = self.network(**self.features(items, padding=True)).logits
        return self._tokenizer.batch_decode(logits.argmax(-1).tolist())

    def answer(self, item: Any) -> Expected:
        """The transcript."""
        best, tokens = self.network(**self.features([item])).logits[0].topk(2)
        chosen, ties = tokens[:, 0].tolist(), (best[:, 0] - best[:, 1] < TIE).nonzero()
        before_tie = self._tokenizer.decode(chosen[: int(ties[0])]) if len(ties) else None
        return Text(self._tokenizer.decode(chosen), before_tie, is_speech=True)
