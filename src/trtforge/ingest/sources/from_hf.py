"""`hf:ORG/NAME` or `hf:FOLDER`, for every head that a task names. No remote code runs."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, explained
from trtforge.ingest.sources import hf_audio, hf_generation, hf_images, hf_texts
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE, find_head
from trtforge.ingest.sources.hf_loading import load_config, load_model, load_processor, location
from trtforge.ingest.sources.settings import ExportSettings


class Wrapper(torch.nn.Module):
    """Positional inputs in, and tensors out."""

    def __init__(self, model: Any, outputs: Callable[[Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.wrapped, self.outputs, self.names = model, outputs, [model.main_input_name]

    def forward(self, *tensors: Any) -> Any:
        """What `outputs` makes of the model's result and its inputs."""
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.outputs(self.wrapped(**inputs), inputs)


def export_hf(settings: ExportSettings) -> Exported:
    """A Hugging Face model as ONNX, with its processor."""
    name, where = location(settings)
    commit, config = where["revision"], load_config(settings)
    task, outputs = find_head(name, config)
    kind, model = tasks.task_class(task), load_model(settings)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    info, takes = ExportInfo(task=task), model.main_input_name
    load = partial(load_processor, settings)
    if task is None:
        return hf_generation.export(model, load, settings, info)
    module = Wrapper(model, lambda result, _: kind.exported(result, outputs))
    if kind.is_vector:
        pooling = ("pooler", False) if takes == "pixel_values" else _pooling(name, commit, info)
        module.outputs = lambda result, inputs: _pooled(result, inputs, *pooling)
    info.task = kind.of_head(task, config, takes)
    info.metadata |= kind.head_metadata
    labels = [label for _, label in sorted(config.id2label.items())]
    info.classes = tasks.task_class(info.task).class_names(labels)
    modality = {"pixel_values": hf_images, "input_ids": hf_texts}.get(takes, hf_audio)
    return modality.export(module, load, outputs, settings, info)


def _pooled(result: Any, inputs: dict[str, Any], pooling: str, normalize: bool) -> Any:
    if pooling == "pooler":
        return result.pooler_output.flatten(1)
    if pooling == "cls":
        pooled = result.last_hidden_state[:, 0]
    else:
        mask = inputs["attention_mask"].unsqueeze(-1).float()
        length = mask.sum(1).clamp(min=1)
        length = length.sqrt() if pooling == "mean_sqrt_len" else length
        pooled = (result.last_hidden_state * mask).sum(1) / length
    return torch.nn.functional.normalize(pooled, dim=1) if normalize else pooled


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
