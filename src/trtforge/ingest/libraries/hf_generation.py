"""Models that generate, through transformers' `generate`."""

from collections.abc import Sequence
from typing import Any

from trtforge.core.tensors import Array, Arrays
from trtforge.ingest.libraries.answers import TIE, Expected, Text
from trtforge.ingest.libraries.hf_audio import AudioModel
from trtforge.ingest.libraries.hf_model import Transformers
from trtforge.ingest.libraries.images import ImageLibrary
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources import hf_rules
from trtforge.ingest.sources.hf_loading import load_processor
from trtforge.runtime.drivers.loop.record import IDS, Loop


class Generating(Transformers):
    """Greedy decoding, of as many tokens as the bundle has room for."""

    most_answers = 3
    remark = "`generate` was run greedily, with the generation settings that the bundle applies."
    is_speech = False

    def __init__(self, request: Request, model: Any) -> None:
        super().__init__(request, model)
        self.tokenizer = load_processor(request.source, "AutoTokenizer")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        rules, output = model.generation_config, Loop(**request.info.driver.options).output
        list(hf_rules.make_greedy(rules, model.config.is_encoder_decoder))
        rules.max_new_tokens, rules.use_cache = output - len(hf_rules.openings(rules)), True
        rules.cache_implementation, rules.return_dict_in_generate = None, True

    def encoded(self, items: Sequence[Any]) -> dict[str, Any]:
        """Return the arguments of `generate` for raw items."""
        raise NotImplementedError

    def run(self, items: Sequence[Any]) -> object:
        """The text for each item."""
        tokens, _ = self._generate(self.encoded(items), with_scores=False)
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def answer(self, item: Any) -> Expected:
        """The text, and where a choice was a tie."""
        return self._answer_to(self.encoded([item]))

    def _answer_to(self, inputs: dict[str, Any]) -> Expected:
        (tokens,), scores = self._generate(inputs, with_scores=True)
        leads = (step[0].topk(2).values for step in scores)
        tie = next(
            (at for at, (best, next_best) in enumerate(leads) if best - next_best < TIE), None
        )
        before = None if tie is None else self._text(tokens[: len(tokens) - len(scores) + tie])
        return Text(self._text(tokens), before, self.is_speech)

    def inputs(self, item: Any) -> Arrays:
        """What `generate` is given."""
        return {name: each.numpy() for name, each in self.encoded([item]).items()}

    def model_alone(self, items: Sequence[Any]) -> None:
        """None, since the length of a run depends on its answers."""

    def _generate(self, inputs: dict[str, Any], with_scores: bool) -> tuple[Any, Any]:
        model = self.network
        model.generation_config.output_scores = with_scores
        found = model.generate(**inputs)
        prompt = 1 if model.config.is_encoder_decoder else inputs[IDS].shape[1]
        return found.sequences[:, prompt:].tolist(), found.scores

    def _text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


class Writer(Generating):
    """From a prompt."""

    loader = "AutoTokenizer"

    def encoded(self, items: Sequence[Any]) -> dict[str, Any]:
        """A text that a chat template made has its first token already, and gets no second."""
        tokenizer, has_encoder = self.tokenizer, self.network.config.is_encoder_decoder
        first = None if has_encoder else tokenizer.bos_token
        rows = [
            tokenizer(text, add_special_tokens=not (first and text.startswith(first)))[IDS]
            for text in items
        ]
        side = "right" if has_encoder else "left"
        options = {"padding": len(rows) > 1, "padding_side": side, "return_tensors": "pt"}
        return self.on_device(tokenizer.pad({IDS: rows}, return_attention_mask=True, **options))


class Listener(Generating, AudioModel):
    """From audio."""

    is_speech = True

    def encoded(self, items: Sequence[Any]) -> dict[str, Any]:
        """The feature extractor's result."""
        pads_itself = hasattr(self.processor, "n_samples") or len(items) == 1
        return self.features(items, **({} if pads_itself else {"padding": True}))


class ImageReader(Generating, ImageLibrary):
    """From an image."""

    loader = "AutoImageProcessor"

    def encoded(self, items: Sequence[Any]) -> dict[str, Any]:
        """The image processor's pixels."""
        found = self.processor(list(map(self.image, items)), return_tensors="pt")
        return self.on_device({"pixel_values": found["pixel_values"]})

    def answer_from(self, item: Any, pixels: Array) -> Expected:
        """The pixels go straight to `generate`, which calls the encoder and not the model."""
        return self._answer_to({"pixel_values": next(self.network.parameters()).new_tensor(pixels)})


def open_generating(request: Request, model: Any) -> Generating:
    """Return the kind that suits the model's input."""
    kinds = {IDS: Writer, "pixel_values": ImageReader}
    return kinds.get(model.main_input_name, Listener)(request, model)
