"""Text models in transformers and in sentence-transformers."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trtforge.ingest.libraries.answers import Expected, Scores, Spans, Tags, Vector, Word
from trtforge.ingest.libraries.hf_model import Transformers
from trtforge.ingest.libraries.library import Library, Request
from trtforge.ingest.sources import hf_loading

LONGEST_ANSWER, SPANS_KEPT = 30, 20


class TextModel(Transformers):
    """Runs through its tokenizer."""

    loader = "AutoTokenizer"

    def __init__(self, request: Request, model: Any) -> None:
        super().__init__(request, model)
        self.processor.pad_token = self.processor.pad_token or self.processor.eos_token
        config = model.config.get_text_config()
        # A decoder refuses a batch without it. Only the timing, on the GPU, has batches.
        if request.device != "cpu" and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = self.processor.pad_token_id

    @property
    def cut(self) -> dict[str, Any]:
        """The tokenizer's options that cut a text to the length that the model takes."""
        own = min(self.processor.model_max_length, self.request.info.size_limits["sequence"])
        return {"truncation": True, "max_length": self.longest or own}

    def outputs(self, texts: Sequence[Any], **options: Any) -> tuple[Any, Any]:
        """Return the model's outputs for texts or pairs, and the tokenizer's own result."""
        given = [text if isinstance(text, str) else tuple(text) for text in texts]
        tokens = self.processor(given, padding=True, return_tensors="pt", **self.cut | options)
        taken = inspect.signature(self.network.forward).parameters
        inputs = self.on_device({name: each for name, each in tokens.items() if name in taken})
        return self.network(**inputs), tokens


class Classifier(TextModel):
    """The pipeline `text-classification`."""

    @cached_property
    def _pipeline(self) -> Any:
        return self.classifier("text-classification", tokenizer=self.processor)

    def run(self, items: Sequence[Any]) -> object:
        """The best classes of each text."""
        return self._called(items, top_k=5)

    def answer(self, item: Any) -> Expected:
        """The score of every class."""
        return self.scores(self._called([item], top_k=None)[0])

    def _called(self, items: Sequence[Any], **options: Any) -> Any:
        given = [i if isinstance(i, str) else {"text": i[0], "text_pair": i[1]} for i in items]
        return self._pipeline(given, batch_size=len(items), **self.cut | options)


class Encoder(TextModel):
    """The mean of the tokens, as sentence-transformers takes it of a model that names none."""

    def run(self, items: Sequence[Any]) -> Any:
        """The vector of each text."""
        outputs, tokens = self.outputs(items, return_attention_mask=True)
        rows = zip(outputs.last_hidden_state.float().cpu(), tokens.attention_mask, strict=True)
        return [row[mask > 0].mean(0).numpy() for row, mask in rows]

    def answer(self, item: Any) -> Expected:
        """The vector."""
        return Vector(self.run([item])[0])


class Tagger(TextModel):
    """Each word has the tag of its first token, as under the pipeline's strategy `first`."""

    def adapt(self, item: Any) -> Any:
        """A text is given as its words."""
        return item.split() if isinstance(item, str) else item

    def run(self, items: Sequence[Any]) -> object:
        """The entities of each text."""
        return self._pipeline([" ".join(words) for words in items], batch_size=len(items))

    def answer(self, item: Any) -> Expected:
        """The probabilities of each word's tags."""
        outputs, tokens = self.outputs([" ".join(item)], return_offsets_mapping=True)
        rows, words, start = outputs.logits[0].softmax(-1).numpy(), [], 0
        spans = [
            (at, *span)
            for at, span in enumerate(tokens["offset_mapping"][0].tolist())
            if tokens.sequence_ids(0)[at] is not None
        ]
        for word in item:
            # The space before a word may be a token of its own, which is then the word's first.
            end = start + len(word)
            first = next((at for at, a, b in spans if b >= start and a < end), None)
            words += [] if first is None else [Word(start, end, rows[first])]
            start = end + 1
        labels = [label for _, label in sorted(self.network.config.id2label.items())]
        return Tags(words, self.request.classes or labels)

    @cached_property
    def _pipeline(self) -> Any:
        from transformers import pipeline

        options = {"tokenizer": self.processor, "aggregation_strategy": "first"}
        return pipeline("token-classification", self.network, device=self.network.device, **options)


class Reader(TextModel):
    """Extractive question answering as in SQuAD's scripts, since transformers has no pipeline."""

    def run(self, items: Sequence[Any]) -> list[Expected]:
        """The likeliest spans of each context."""
        pairs = [(question.strip(), context) for question, context in items]
        outputs, tokens = self.outputs(pairs, truncation="only_second", return_offsets_mapping=True)
        logits = torch.stack([outputs.start_logits, outputs.end_logits], 1).float().cpu()
        return [_spans(logits[row], tokens, row, pair[1]) for row, pair in enumerate(pairs)]

    def answer(self, item: Any) -> Expected:
        """The likeliest spans."""
        return self.run([item])[0]


class SentenceEncoder(Library):
    """`SentenceTransformer.encode`."""

    package = "sentence-transformers"
    load, method = staticmethod(hf_loading.load_sentence_transformer), "encode"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._model = self.placed(self.load(request.source))
        self.network, self._own_length = self._model[0].auto_model, self._model.max_seq_length

    def run(self, items: Sequence[Any]) -> Any:
        """The vector of each text."""
        self._model.max_seq_length = min(self.longest or self._own_length, self._own_length)
        run = getattr(self._model, self.method)
        return run(list(items), batch_size=len(items), show_progress_bar=False)

    def answer(self, item: Any) -> Expected:
        """The vector."""
        return Vector(self.run([item])[0])


class CrossEncoder(SentenceEncoder):
    """`CrossEncoder.predict`."""

    load, method = staticmethod(hf_loading.load_cross_encoder), "predict"

    def answer(self, item: Any) -> Expected:
        """The scores."""
        return Scores(np.ravel(self.run([item])[0]))


def _spans(logits: Any, tokens: Any, row: int, context: str) -> Spans:
    """The first token stands for no answer, and only the context's tokens compete with it."""
    first = int(tokens["attention_mask"][row].argmax()) if "attention_mask" in tokens else 0
    inside = [at for at, text in enumerate(tokens.sequence_ids(row)) if text == 1]
    starts, ends = logits[:, [first, *inside]].double().softmax(-1)
    table = torch.outer(starts[1:], ends[1:]).triu().tril(LONGEST_ANSWER - 1)
    best, offsets = table.flatten().topk(min(SPANS_KEPT, table.numel())), tokens["offset_mapping"]
    found = []
    for score, at in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        begin, last = (offsets[row, inside[each]] for each in divmod(at, len(inside)))
        found.append((int(last[1]), context[begin[0] : last[1]].strip(), score))
    return Spans(found, float(starts[0] * ends[0]))
