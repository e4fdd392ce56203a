"""`hf:ORG/NAME` or `hf:FOLDER`: image and text classifiers and embedders. No remote code runs."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.utils import cached_file

from trtforge.config.data import Range
from trtforge.errors import TrtforgeError, explained, listed
from trtforge.sources.exported import Exported, ExportInfo
from trtforge.sources.images import export_image_model
from trtforge.sources.kinds import hub_file
from trtforge.sources.settings import ExportSettings
from trtforge.sources.torch_onnx import Tensors, export_checked

DEFAULT_SEQUENCE = 128
HEADS = {
    "ForImageClassification": "AutoModelForImageClassification",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForMaskedLM": "AutoModel",
    "Model": "AutoModel",
}
OWN_CODE = "Wrap it in a function of your own, and set `source: module:function`."


class Wrapper(torch.nn.Module):
    """Positional inputs in, one tensor out."""

    def __init__(self, model: Any, names: list[str], pooling: str, normalize: bool = False) -> None:
        super().__init__()
        self.wrapped, self.names, self.pooling, self.normalize = model, names, pooling, normalize

    def forward(self, *tensors: Any) -> Any:
        """The logits, or the pooled embedding."""
        inputs = dict(zip(self.names, tensors, strict=True))
        result = self.wrapped(**inputs)
        if self.pooling == "logits":
            return result.logits
        if self.pooling == "pooler":
            return result.pooler_output.flatten(1)
        if self.pooling == "cls":
            pooled = result.last_hidden_state[:, 0]
        else:
            mask = inputs["attention_mask"].unsqueeze(-1).float()
            length = mask.sum(1).clamp(min=1)
            length = length.sqrt() if self.pooling == "mean_sqrt_len" else length
            pooled = (result.last_hidden_state * mask).sum(1) / length
        return torch.nn.functional.normalize(pooled, dim=1) if self.normalize else pooled


def export_hf(settings: ExportSettings) -> Exported:
    """A Hugging Face model as ONNX, with its processor."""
    name = settings.source.removeprefix("hf:")
    commit = (
        None if Path(name).is_dir() else hub_file(settings.source, settings.revision).parent.name
    )
    where = {"revision": commit, "trust_remote_code": False}
    with explained(f"transformers cannot load {name}.", OWN_CODE):
        model, classifies = _load(name, where)
        is_image = model.main_input_name == "pixel_values"
        loader = transformers.AutoImageProcessor if is_image else transformers.AutoTokenizer
        processor = loader.from_pretrained(name, **where)
    info = ExportInfo(task="classification" if classifies else "embedding")
    if classifies:
        labels = [label for _, label in sorted(model.config.id2label.items())]
        info.classes = [list(dict.fromkeys([*label.split(", "), label])) for label in labels]
    output = "logits" if classifies else "embedding"
    if is_image:
        info.processor = "image"
        shape = processor(Image.new("RGB", (640, 480)), return_tensors="pt")["pixel_values"].shape[
            1:
        ]
        module = Wrapper(model, ["pixel_values"], "logits" if classifies else "pooler")
        exported = export_image_model(module, ("pixel_values", output), shape, settings, info)
    else:
        info.processor = "text"
        pooling = ("logits", False) if classifies else _pooling(name, commit, info)
        module = Wrapper(model, list(processor("text")), *pooling)
        exported = _export_text(module, processor, output, settings, info)
    exported.processor = processor
    return exported


def _load(name: str, where: dict[str, Any]) -> tuple[Any, bool]:
    config = transformers.AutoConfig.from_pretrained(name, **where)
    architecture = (config.architectures or ["Model"])[0]
    head = next((auto for end, auto in HEADS.items() if architecture.endswith(end)), None)
    if head is None or config.is_encoder_decoder or "LMHead" in architecture:
        raise TrtforgeError(
            f"{name} is a {architecture}, and `hf:` takes classifiers and embedders.", OWN_CODE
        )
    model, loading = getattr(transformers, head).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **where
    )
    pooler_unused = head == "AutoModel" and model.main_input_name == "input_ids"
    missing = [key for key in loading["missing_keys"] if not (pooler_unused and "pooler" in key)]
    if missing:
        raise TrtforgeError(
            f"{name} has no weights for {listed(sorted(missing))}, which would be left random.",
            "Give a trained checkpoint.",
        )
    return model, head != "AutoModel"


def _pooling(name: str, commit: str | None, info: ExportInfo) -> tuple[str, bool]:
    """How sentence-transformers turns this model's tokens into one vector."""

    def read(file: str) -> Any:
        with explained(f"cannot read {file} of {name}.", "Check the network."):
            found = cached_file(
                name, file, revision=commit, _raise_exceptions_for_missing_entries=False
            )
            return found and json.loads(Path(found).read_bytes())

    steps = {step["type"].rsplit(".")[-1]: step["path"] for step in read("modules.json") or ()}
    if "Pooling" not in steps:
        info.notes.append("The model names no pooling, so its embedding is the mean of its tokens.")
        return "mean", False
    config = read(f"{steps['Pooling']}/config.json")
    modes = [
        re.sub("^pooling_mode_|_tokens?$", "", key)
        for key, on in config.items()
        if key.startswith("pooling_mode_") and on
    ]
    modes = modes or [config.get("pooling_mode")]
    known = modes in (["mean"], ["mean_sqrt_len"], ["cls"])
    if not known or steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise TrtforgeError(f"{name} does more than mean or CLS pooling.", OWN_CODE)
    return modes[0], "Normalize" in steps


def _export_text(
    module: Wrapper, tokenizer: Any, output: str, settings: ExportSettings, info: ExportInfo
) -> Exported:
    positions = getattr(
        module.wrapped.config, "max_position_embeddings", tokenizer.model_max_length
    )
    longest = min(tokenizer.model_max_length, positions)
    info.size_limits = {"sequence": longest}
    info.default_sizes = {"sequence": min(DEFAULT_SEQUENCE, longest)}
    lengths = Range(min=min(5, longest), opt=min(16, longest), max=min(77, longest))

    def make_feed(batch: int, at: str) -> Tensors:
        texts = [" ".join(["one two three"] * (1 + 9 * row)) for row in range(batch)]
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        encoded = tokenizer(texts, max_length=getattr(lengths, at), **options)
        return {name: encoded[name] for name in module.names}

    axes = {name: {0: "batch", 1: "sequence"} for name in module.names}
    model, info.framework_error = export_checked(module, make_feed, axes, settings.opset, [output])
    return Exported(model, info)
