"""Exporting a model of sentence-transformers, with that library's own modules in the graph."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.preprocessing import MASK, Preprocessing, TextRules
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE
from trtforge.ingest.sources.hf_texts import NO_LIMIT, Trials, export_texts
from trtforge.ingest.sources.hf_tokenizers import text_rules
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.tasks.modalities.texts import TextEncoder

TRIAL_TEXTS = ("one two three", "  Two, Café 3.\n", "one Two three " * 3000)


class Modules(torch.nn.Module):
    """The library's modules in their order, from positional inputs to one output."""

    def __init__(self, library: Any, output: str, features: dict[str, Any]) -> None:
        """`features` are those beside the tensors, such as the length of the prompt."""
        super().__init__()
        first, *others = library
        # Only the network of the first is a child, so that its layers keep their usual names.
        self.wrapped, self.run_first = first.auto_model, first.forward
        self.head, self.ending = torch.nn.ModuleList(others), torch.nn.Identity()
        self.output, self.features, self.names = output, features, ["input_ids"]
        self.width = getattr(library, "truncate_dim", None)
        self.skipped = 0
        for module in others:
            if not getattr(module, "include_prompt", True):
                self.skipped = features.get("prompt_length", 0)
                module._exclude_prompt_from_mask = _without_prompt

    def forward(self, *tensors: Any) -> Any:
        """Return what `encode` or `predict` does."""
        features = self.run_first(self.features | dict(zip(self.names, tensors, strict=True)))
        for module in self.head:
            if getattr(module, "pooling_mode", None) == "cls" and not self.skipped:
                # With padding on the right, pooling need not search the mask for the first token.
                features["cls_token_embeddings"] = features["token_embeddings"][:, 0]
            features = module(features)
        result = features[self.output]
        return self.ending(result[..., : self.width] if self.width else result)


def export_embedder(library: Any, settings: ExportSettings) -> Exported:
    """Export a `SentenceTransformer`, whose output is what `encode` gives."""
    info = ExportInfo(task="embedding")
    trials = _trials(library, "sentence_embedding", False, info)
    if not library.default_prompt_name and any(library.prompts.values()):
        info.notes.append("The model has prompts and no default one, so a text gets none.")
    return export_texts(trials, NO_LIMIT, ["embedding"], settings, info)


def export_ranker(library: Any, settings: ExportSettings) -> Exported:
    """Export a `CrossEncoder`, whose answer is what `predict` gives."""
    if library.num_labels != 1:
        raise TrtforgeError(
            f"the model is a CrossEncoder with {library.num_labels} labels and with modules or a "
            "prompt of its own. `hf:` takes such a model only if it gives one score.",
            OWN_CODE,
        )
    info = ExportInfo(task="ranking")
    trials = _trials(library, "scores", True, info)
    # In 16 bits a sigmoid would make the best passages tie, so that one is left to the host.
    info.metadata["sigmoid"] = isinstance(library.activation_fn, torch.nn.Sigmoid)
    if not info.metadata["sigmoid"]:
        trials.module.ending = library.activation_fn
    return export_texts(trials, NO_LIMIT, ["logits"], settings, info)


def _trials(library: Any, output: str, takes_pairs: bool, info: ExportInfo) -> Trials:
    tokenizer = library.tokenizer
    if tokenizer is None or {*library[0].modalities} - {"text", "message"}:
        raise TrtforgeError(
            "the model takes more than text, and `hf:` takes only the text models of "
            "sentence-transformers.",
            OWN_CODE,
        )
    info.text = rules = text_rules(tokenizer)
    rules.prompt = library.prompts.get(library.default_prompt_name) or ""
    items = [(TRIAL_TEXTS[1] if takes_pairs else None, text) for text in TRIAL_TEXTS]
    given = [(first, text) if first else text for first, text in items]
    with explained("sentence-transformers cannot tokenize a text for this model.", OWN_CODE):
        found = [library.preprocess([each], prompt=rules.prompt or None) for each in given]
    longest, limit = found[-1]["input_ids"].numel(), min(library.max_seq_length, NO_LIMIT)
    is_cut = longest < len(tokenizer(TRIAL_TEXTS[-1])["input_ids"])
    rules.max_length = longest if is_cut else limit
    _check_tokens(tokenizer, rules, given, found)
    features = {name: value for name, value in found[0].items() if not torch.is_tensor(value)}
    module = Modules(library, output, features)
    return Trials(module, tokenizer, rules, module.skipped)


def _check_tokens(tokenizer: Any, rules: TextRules, items: list[Any], found: list[Any]) -> None:
    """The library's configs can pass any option to its tokenizer, so only a trial can tell."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        encoder = TextEncoder(Preprocessing(kind="text", inputs=[], text=rules), Path(folder))
        for item, features in zip(items, found, strict=True):
            text, pair = (item, None) if isinstance(item, str) else item
            theirs = features["input_ids"]
            theirs = theirs[features[MASK] > 0] if MASK in features else theirs[0]
            if encoder.cut(text, pair, NO_LIMIT, lambda _: None).ids == theirs.tolist():
                continue
            cause = (
                "puts each text into a chat template"
                if features.get("modality") == "message"
                else "tokenizes with options of its own"
            )
            raise TrtforgeError(
                f"sentence-transformers {cause} for this model, which a bundle cannot do.",
                f"{OWN_CODE} Give its tokens as arrays.",
            )


def _without_prompt(mask: Any, prompt_length: int) -> Any:
    """The library's own way branches on the mask's values, which an export cannot."""
    return mask * (mask.cumsum(1) > prompt_length)
