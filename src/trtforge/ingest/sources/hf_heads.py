"""Which task a model of transformers has, by the name of its class."""

import inspect
import re
import typing
from collections.abc import Sequence
from typing import Any

import transformers

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, listed

OWN_CODE = (
    "Make it a torch.nn.Module from tensors to tensors in a function of your own, and set "
    "`source: module:function` and `inputs`."
)
GENERATES = re.compile("LMHead|ForCausalLM|ForConditionalGeneration")
# What an argument of `forward` holds.
INPUTS = {
    "input_ids": "text", "pixel_values": "images", "flattened_patches": "images",
    "input_values": "audio", "input_features": "audio", "bbox": "the boxes of its words",
    "visual_feats": "features of images", "xpath_tags_seq": "the tags of a web page",
    "input_points": "points or boxes", "task_inputs": "the name of a task",
    "pixel_values_videos": "videos", "past_values": "time series",
    "spatial_shapes": "the shapes of their patches",
}  # fmt: skip
SPEAKS = re.compile("ToSpeech|^Bark|^Vits|^FastSpeech|^Musicgen|^Csm|^Dia[FM]")


def find_head(name: str, config: Any, named: str | None = None) -> tuple[str | None, Sequence[str]]:
    """Return the task, and the outputs to export. A model that generates has neither.

    `named` is the task that the user has named, if that decides between two for one head.
    """
    architecture = (config.architectures or ["Model"])[0]
    known = getattr(transformers, architecture, None)
    if has_two_towers(known):
        return "embedding", ()
    if known and hasattr(known, "forward"):
        _check_inputs(f"{name} is a {architecture}", known, config)
    if known.can_generate() if known else GENERATES.search(architecture):
        return None, ()
    heads = {
        end: (task, outputs)
        for task in tasks.TASKS
        for end, outputs in tasks.task_class(task).heads.items()
    }
    heads |= {end: (named or "", own) for end, own in tasks.task_class(named).named_heads.items()}
    ends = sorted((end for end in heads if architecture.endswith(end)), key=len)
    if not ends or (
        ends[-1] == "Model" and (config.is_encoder_decoder or "LMHead" in architecture)
    ):
        raise TrtforgeError(
            f"{name} is a {architecture}, and `hf:` takes models that generate, and the heads "
            f"{listed(sorted(heads), 40)}.",
            OWN_CODE,
        )
    task, outputs = heads[ends[-1]]
    if known and tasks.task_class(task).is_vector and INPUTS.get(known.main_input_name) == "audio":
        raise TrtforgeError(
            f"{name} is a {architecture}, which takes audio and has no head. `hf:` makes "
            "embeddings of texts and of images only.",
            OWN_CODE,
        )
    return task, outputs


def has_two_towers(kind: Any) -> bool:
    """Whether a class embeds an image and a text apart, from their usual inputs, as CLIP does."""
    if not (hasattr(kind, "get_image_features") and hasattr(kind, "get_text_features")):
        return False
    forward = inspect.signature(kind.forward)
    results = typing.get_args(forward.return_annotation) or [forward.return_annotation]
    fields = {name for each in results for name in getattr(each, "__dataclass_fields__", ())}
    takes_patches = "spatial_shapes" in forward.parameters
    return fields >= {"image_embeds", "text_embeds", "logits_per_image"} and not takes_patches


def pads_to_full_length(model: Any) -> bool:
    """Whether a two-tower model reads a text's last position, padding or not, as SigLIP does."""
    return "siglip" in model.config.text_config.model_type


def _check_inputs(subject: str, kind: Any, config: Any) -> None:
    """Refuse, before any weights are read, a model that needs more than one text, image or clip."""
    arguments = inspect.signature(kind.forward).parameters
    takes = list(dict.fromkeys(INPUTS[name] for name in arguments if name in INPUTS))
    needed = {
        INPUTS[n] for n, each in arguments.items() if n in INPUTS and each.default is each.empty
    }
    main = INPUTS.get(str(kind.main_input_name))
    if SPEAKS.search(kind.__name__) or "audio" in (getattr(kind, "output_modalities", None) or ()):
        raise TrtforgeError(f"{subject}, which makes audio. `hf:` takes no such model.", OWN_CODE)
    if kind.can_generate():
        reads_image_alone = kind.main_input_name == "pixel_values" and takes == ["images"]
        if "images" in {main, *needed} and not (reads_image_alone and config.is_encoder_decoder):
            raise TrtforgeError(
                f"{subject}, which writes text about an image. Of such models, `hf:` takes "
                "encoder-decoders whose only input is the pixels, such as TrOCR.",
                "Its image encoder alone can be an engine: return that from a function of your "
                "own, and set `source: module:function` and `inputs`.",
            )
        return
    if main == "images" and hasattr(config, "num_frames"):
        main, takes = "videos", ["videos"]
    # A language model that can also look at images classifies a text without any.
    reads_text_alone = "Classification" in kind.__name__ and hasattr(config, "text_config")
    if main not in ("text", "images", "audio") or (takes[1:] and not reads_text_alone):
        what = " and ".join(takes) or f'an input called "{kind.main_input_name}"'
        raise TrtforgeError(
            f"{subject}, which takes {what}. `hf:` takes models of one text, image or audio clip, "
            "and those that embed images and texts apart, as CLIP does.",
            OWN_CODE,
        )
