"""Exporting a two-tower model of transformers, such as CLIP, as a graph of two separate halves."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from trtforge.compiler.graph.walk import declared_inputs
from trtforge.core.batching import DriverRecord
from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import relative_error
from trtforge.ingest.sources import hf_images, hf_texts
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE, pads_to_full_length
from trtforge.ingest.sources.hf_tokenizers import text_rules
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import SAME_AS_FRAMEWORK, Tensors, export_checked
from trtforge.runtime.drivers import towers
from trtforge.tasks.towers import TOWERS

PIXELS = "pixel_values"
OUTPUTS = [towers.output_of(tower) for tower in TOWERS]


class TextTower(torch.nn.Module):
    """A text's inputs, in the order of `names`, to its unit vector."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.names = model, list[str]()

    @property
    def wrapped(self) -> Any:
        """The text encoder, whose config gives its positions and its padding."""
        return self.model.text_model

    def forward(self, *tensors: Any) -> Any:
        """The vector of each text."""
        return _unit(self.model.get_text_features(**dict(zip(self.names, tensors, strict=True))))


class BothTowers(torch.nn.Module):
    """Pixels and a text's inputs to a unit vector for each, with nothing that joins them."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.wrapped, self.names = model, names

    def forward(self, pixels: Any, *tensors: Any) -> Any:
        """The vector of each image, and that of each text."""
        texts = self.wrapped.get_text_features(**dict(zip(self.names, tensors, strict=True)))
        return _unit(self.wrapped.get_image_features(pixel_values=pixels)), _unit(texts)


@dataclass
class Processors:
    """An image processor and a tokenizer, whose files have different names."""

    images: Any
    tokenizer: Any

    def save_pretrained(self, folder: Path) -> None:
        """Save both in one folder."""
        self.images.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def export(
    model: Any, load: Callable[[str], Any], settings: ExportSettings, info: ExportInfo
) -> Exported:
    """Images have the processor's size. Texts have a dynamic length, if the model allows that."""
    processor, tokenizer = load("AutoImageProcessor"), load("AutoTokenizer")
    hf_images.imitate(processor, False, info)
    shape = hf_images.pixels_of(processor, Image.new("RGB", hf_images.USUAL), False).shape
    trials, lengths = _text_trials(model, tokenizer, info)
    names = trials.module.names

    def make_feed(batch: int, at: str) -> Tensors:
        return {PIXELS: torch.randn(batch, *shape)} | trials.batch(batch, getattr(lengths, at))

    module = BothTowers(model, names)
    _check_against_forward(module, make_feed(2, "opt"))
    # Axes that shared a name would be taken as equal, and one tower could then read the other's.
    text_axes = {0: "text_batch"} | ({} if pads_to_full_length(model) else {1: "sequence"})
    axes = {PIXELS: {0: "image_batch"}} | dict.fromkeys(names, text_axes)
    graph, info.framework_error = export_checked(module, make_feed, axes, settings.opset, OUTPUTS)
    for name, port in declared_inputs(graph).items():
        if any(isinstance((port.dims or ())[axis], int) for axis in axes[name]):
            raise TrtforgeError(f'the model exports only with "{name}" as {port}.', OWN_CODE)
    info.driver = DriverRecord(name=towers.NAME, options={"image": [PIXELS], "text": names})
    return Exported(graph, info, Processors(processor, tokenizer))


def _text_trials(model: Any, tokenizer: Any, info: ExportInfo) -> tuple[hf_texts.Trials, Range]:
    """Settle how texts are cut and padded. The range has the lengths to check the export at."""
    info.text = text_rules(tokenizer)
    trials = hf_texts.Trials(TextTower(model), tokenizer, info.text)
    # SigLIP's tokenizer gives no mask, and with one the model would answer otherwise.
    taken = inspect.signature(model.get_text_features).parameters
    trials.module.names = [name for name in tokenizer("text") if name in taken]
    limit = min(tokenizer.model_max_length, hf_texts.LONGEST_DEFAULT)
    if not pads_to_full_length(model):
        return trials, hf_texts.settle_lengths(trials, limit, info)
    length = min(limit, model.config.text_config.max_position_embeddings)
    info.size_limits = {"sequence": length}
    info.notes.append(f"Every text is padded to {length} tokens, as in the model's training.")
    return trials, Range.only(length)


def _check_against_forward(module: BothTowers, feed: Tensors) -> None:
    """The towers alone must give the vectors that the whole model compares."""
    what = f"the towers of this {type(module.wrapped).__name__}"
    with torch.no_grad(), explained(f"{what} do not run on its processor's inputs.", OWN_CODE):
        apart, whole = module(*feed.values()), module.wrapped(**feed)
    for name, vectors in zip(OUTPUTS, apart, strict=True):
        own = whole[name].numpy()
        if own.shape != vectors.shape or relative_error(vectors.numpy(), own) > SAME_AS_FRAMEWORK:
            raise TrtforgeError(f"{what} do not give its {name} by themselves.", OWN_CODE)


def _unit(features: Any) -> Any:
    return features.pooler_output / features.pooler_output.norm(dim=-1, keepdim=True)
