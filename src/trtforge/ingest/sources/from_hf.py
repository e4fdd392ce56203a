"""`hf:ORG/NAME` or `hf:FOLDER`, for every head that a task names. No remote code runs."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.ingest.sources import hf_audio, hf_generation, hf_images, hf_texts
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hub import hub_file
from trtforge.ingest.sources.settings import ExportSettings

OWN_CODE = "Wrap it in a function of your own, and set `source: module:function`."
# Weights that only training uses, which a checkpoint may well lack.
FOR_TRAINING = ("masked_spec_embed",)
GENERATES = re.compile("LMHead|ForCausalLM|ForConditionalGeneration")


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
    name = settings.source.removeprefix("hf:")
    commit = (
        None if Path(name).is_dir() else hub_file(settings.source, settings.revision).parent.name
    )
    where = {"revision": commit, "trust_remote_code": False}
    with explained(f"transformers cannot load {name}.", OWN_CODE):
        config = transformers.AutoConfig.from_pretrained(name, **where)
        task, outputs = _head(name, config)
        kind = tasks.task_class(task)
        model = _load(name, config, task is None, kind.is_vector, where)
    info, takes = ExportInfo(task=task), model.main_input_name

    def load(loader: str) -> Any:
        way_out = "Save its processor or tokenizer in the same folder, with save_pretrained."
        with explained(f"transformers cannot load the processor of {name}.", way_out):
            return getattr(transformers, loader).from_pretrained(name, **where)

    if task is None:
        return hf_generation.export(model, load, settings, info)
    module = Wrapper(model, lambda result, _: kind.exported(result, outputs))
    if kind.is_vector:
        pooling = ("pooler", False) if takes == "pixel_values" else _pooling(name, commit, info)
        module.outputs = lambda result, inputs: _pooled(result, inputs, *pooling)
    info.task = kind.of_head(task, config.num_labels, takes == "input_ids")
    labels = [label for _, label in sorted(config.id2label.items())]
    info.classes = tasks.task_class(info.task).class_names(labels)
    modality = {"pixel_values": hf_images, "input_ids": hf_texts}.get(takes, hf_audio)
    return modality.export(module, load, outputs, settings, info)


def _head(name: str, config: Any) -> tuple[str | None, Sequence[str]]:
    """The task, and the outputs to export. A model that can generate has no one head."""
    architecture = (config.architectures or ["Model"])[0]
    known = getattr(transformers, architecture, None)
    if known.can_generate() if known else GENERATES.search(architecture):
        return None, ()
    heads = {
        end: (task, outputs)
        for task in tasks.TASKS
        for end, outputs in tasks.task_class(task).heads.items()
    }
    ends = sorted((end for end in heads if architecture.endswith(end)), key=len)
    if not ends or (
        ends[-1] == "Model" and (config.is_encoder_decoder or "LMHead" in architecture)
    ):
        raise TrtforgeError(
            f"{name} is a {architecture}, and `hf:` takes models that generate, and the heads "
            f"{listed(sorted(heads), 40)}.",
            OWN_CODE,
        )
    return heads[ends[-1]]


def _load(name: str, config: Any, generates: bool, is_vector: bool, where: dict[str, Any]) -> Any:
    loader = "AutoModel" if is_vector else config.architectures[0]
    if not hasattr(transformers, loader):  # A subclass of the user's, or a name of long ago.
        writer = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        loader = "AutoModelFor" + (writer if generates else loader.rpartition("For")[2])
    # Written out, attention exports in every release of PyTorch, and TensorRT fuses it.
    where = where | {"attn_implementation": "eager"} if generates else where
    model, loading = getattr(transformers, loader).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **where
    )
    is_pooled = is_vector and model.main_input_name == "input_ids"
    idle = (*FOR_TRAINING, "pooler") if is_pooled else FOR_TRAINING
    if missing := [key for key in loading["missing_keys"] if not any(w in key for w in idle)]:
        raise TrtforgeError(
            f"{name} has no weights for {listed(sorted(missing))}, which would be left random.",
            "Give a trained checkpoint.",
        )
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    return model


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
