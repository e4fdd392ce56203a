"""Loading what an `hf:` source names, on the CPU and in fp32. No remote code runs."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.ingest.sources.hf_heads import OWN_CODE, find_head
from trtforge.ingest.sources.hub import hub_file
from trtforge.ingest.sources.settings import ExportSettings

# Weights that only training uses, which a checkpoint may well lack.
FOR_TRAINING = ("masked_spec_embed",)


def location(settings: ExportSettings) -> tuple[str, dict[str, Any]]:
    """Return the model's name or folder, and the keywords for `from_pretrained`."""
    name = settings.source.removeprefix("hf:")
    is_local = Path(name).is_dir()
    commit = None if is_local else hub_file(settings.source, settings.revision).parent.name
    return name, {"revision": commit, "trust_remote_code": False}


def load_config(settings: ExportSettings) -> Any:
    """Return the model's config, whose `architectures` names its class."""
    name, where = location(settings)
    with explained(f"transformers cannot load {name}.", OWN_CODE):
        return transformers.AutoConfig.from_pretrained(name, **where)


def load_model(settings: ExportSettings) -> Any:
    """Return the model of transformers that is exported, in evaluation mode."""
    (name, where), config = location(settings), load_config(settings)
    task, _ = find_head(name, config)
    generates, is_vector = task is None, tasks.task_class(task).is_vector
    loader = "AutoModel" if is_vector else config.architectures[0]
    if not hasattr(transformers, loader):  # A subclass of the user's, or a name of long ago.
        writer = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        loader = "AutoModelFor" + (writer if generates else loader.rpartition("For")[2])
    # Written out, attention exports in every release of PyTorch, and TensorRT fuses it.
    where = where | {"attn_implementation": "eager"} if generates else where
    with explained(f"transformers cannot load {name}.", OWN_CODE):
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
    return model.eval()


def load_processor(settings: ExportSettings, loader_name: str) -> Any:
    """Return the tokenizer or processor that a class such as `AutoTokenizer` loads."""
    name, where = location(settings)
    way_out = "Save its processor or tokenizer in the same folder, with save_pretrained."
    with explained(f"transformers cannot load the processor of {name}.", way_out):
        return getattr(transformers, loader_name).from_pretrained(name, **where)


def is_sentence_transformer(settings: ExportSettings) -> bool:
    """Return whether the model is an embedder that sentence-transformers saved."""
    name, where = location(settings)
    with explained(f"cannot read modules.json of {name}.", "Check the network."):
        found = cached_file(
            name,
            "modules.json",
            revision=where["revision"],
            _raise_exceptions_for_missing_entries=False,
        )
    return found is not None


def load_sentence_transformer(settings: ExportSettings) -> Any:
    """Return the model as a `SentenceTransformer`."""
    return _in_sentence_transformers(settings, "SentenceTransformer")


def load_cross_encoder(settings: ExportSettings) -> Any:
    """Return the model as a `CrossEncoder`."""
    return _in_sentence_transformers(settings, "CrossEncoder")


def _in_sentence_transformers(settings: ExportSettings, class_name: str) -> Any:
    name, where = location(settings)
    with explained(f"{name} needs sentence-transformers.", 'Run: pip install "trtforge[hf]"'):
        import sentence_transformers
    with explained(f"sentence-transformers cannot load {name}.", OWN_CODE):
        model = getattr(sentence_transformers, class_name)(
            name, device="cpu", model_kwargs={"dtype": torch.float32}, **where
        )
    return model.float().eval()
