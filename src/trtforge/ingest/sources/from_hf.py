"""`hf:ORG/NAME` or `hf:FOLDER`, for every head that a task names. No remote code runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.records.preprocessing import MASK
from trtforge.ingest.sources import (
    hf_audio,
    hf_dense,
    hf_end_token,
    hf_generation,
    hf_images,
    hf_lines,
    hf_loading,
    hf_poses,
    hf_sentences,
    hf_texts,
    hf_towers,
)
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE, find_head, has_two_towers
from trtforge.ingest.sources.settings import ExportSettings


class Wrapper(torch.nn.Module):
    """Positional inputs in, and tensors out."""

    def __init__(self, model: Any, outputs: Callable[[Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.wrapped, self.outputs, self.names = model, outputs, [model.main_input_name]

    def forward(self, *tensors: Any) -> Any:
        """What `outputs` makes of the model's result and its inputs."""
        inputs = dict(zip(self.names, tensors, strict=True))
        if self.wrapped.config.model_type == "xlnet" and MASK in inputs:
            inputs[MASK] = inputs[MASK].float()  # The exporter fails at its `1.0 - mask` otherwise.
        return self.outputs(self.wrapped(**inputs), inputs)


def export_hf(settings: ExportSettings) -> Exported:
    """A Hugging Face model as ONNX, with its processor."""
    if hf_loading.is_sentence_transformer(settings):
        return hf_sentences.export_embedder(
            hf_loading.load_sentence_transformer(settings), settings
        )
    if hf_loading.is_cross_encoder(settings):
        return hf_sentences.export_ranker(hf_loading.load_cross_encoder(settings), settings)
    (name, _), config = hf_loading.location(settings), hf_loading.load_config(settings)
    task, outputs = find_head(name, config, settings.task)
    kind, model = tasks.task_class(task), hf_loading.load_model(settings)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    info, takes = ExportInfo(task=task), model.main_input_name
    load = partial(hf_loading.load_processor, settings)
    if task is None:
        return hf_generation.export(model, load, settings, info)
    if has_two_towers(type(model)):
        return hf_towers.export(model, load, settings, info)
    hf_end_token.select_by_row(model)
    module = Wrapper(model, lambda result, _: kind.exported(result, outputs))
    if kind.is_vector:
        module.outputs = _pooler_output if takes == "pixel_values" else _mean_of_tokens
    if module.outputs is _mean_of_tokens:
        info.notes.append("The model names no pooling, so its embedding is the mean of its tokens.")
    info.task = kind.of_head(task, config, takes)
    info.metadata |= {**kind.head_metadata, **tasks.task_class(info.task).head_metadata}
    labels = [label for _, label in sorted(config.id2label.items())]
    info.classes = tasks.task_class(info.task).class_names(labels)
    modality = {"pixel_values": hf_images, "input_ids": hf_texts}.get(takes, hf_audio)
    if kind.pads_images:
        modality = hf_dense
    elif "heatmaps" in outputs:
        modality = hf_poses
    elif kind.pads_width:
        modality = hf_lines
    return modality.export(module, load, outputs, settings, info)


def _pooler_output(result: Any, inputs: dict[str, Any]) -> Any:
    if getattr(result, "pooler_output", None) is None:
        raise TrtforgeError("the model gives features, and no one vector for an image.", OWN_CODE)
    return result.pooler_output.flatten(1)


def _mean_of_tokens(result: Any, inputs: dict[str, Any]) -> Any:
    if getattr(result, "last_hidden_state", None) is None:
        raise TrtforgeError(
            f"the model gives {listed(result)}, and no vector for a text.", OWN_CODE
        )
    if MASK not in inputs:
        return result.last_hidden_state.mean(1)
    mask = inputs[MASK].unsqueeze(-1).float()
    return (result.last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1)
