"""Loading what an `hf:` source names, on the CPU and in fp32. No remote code runs."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import transformers

from trtforge import tasks
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.ingest.sources.adapter_base import adapter_base
from trtforge.ingest.sources.hf_adapters import Adapter, merge_in_place
from trtforge.ingest.sources.hf_heads import GENERATES, OWN_CODE, find_head, has_two_towers
from trtforge.ingest.sources.hub import (
    ADAPTER_CONFIG,
    MODULES,
    cached_file,
    hub_commit,
    optional_file,
    optional_json,
)
from trtforge.ingest.sources.settings import ExportSettings

# Weights that only training uses, which a checkpoint may well lack.
FOR_TRAINING = ("masked_spec_embed",)
EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
LIBRARY_CONFIG = "config_sentence_transformers.json"
# Before version 5.4, a CrossEncoder was saved as a model of transformers with one of these keys.
CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def location(settings: ExportSettings) -> tuple[str, dict[str, Any]]:
    """Return the model's name or folder, and the keywords for `from_pretrained`."""
    name = settings.source.removeprefix("hf:")
    commit = None if Path(name).is_dir() else hub_commit(name, settings.revision)
    return name, {"revision": commit, "trust_remote_code": False}


def load_config(settings: ExportSettings) -> Any:
    """Return the model's config, whose `architectures` names its class."""
    name, where = _holding(settings, ["config.json"])
    commit = where["revision"]
    if commit and cached_file(name, ADAPTER_CONFIG, commit):
        raise TrtforgeError(
            f"{name} is an adapter, and trtforge takes those from folders only.",
            f"Run `hf download {name} --local-dir FOLDER`, and set `source: hf:FOLDER`.",
        )
    with explained(f"transformers cannot load {name}.", OWN_CODE):
        config = transformers.AutoConfig.from_pretrained(name, **where)
        if adapter := _adapter(settings):
            adapter.adapt_config(config)
    return config


def load_model(settings: ExportSettings) -> Any:
    """Return the model of transformers that is exported, with any adapter merged into it."""
    if saved_as := _saved_as(settings):
        return _in_sentence_transformers(settings, saved_as)[0].auto_model
    (name, where), config = _holding(settings, []), load_config(settings)
    adapter, (task, _) = _adapter(settings), find_head(location(settings)[0], config)
    generates, is_vector = task is None, tasks.task_class(task).is_vector
    loader = (config.architectures or ["AutoModel"])[0]
    is_bare = loader.endswith("Model")
    # An embedder needs no head, unless an adapter's weights are named as those of one that has it.
    if is_vector and not (hasattr(transformers, loader) and (is_bare or adapter)):
        loader, is_bare = "AutoModel", True
    if not hasattr(transformers, loader):  # A subclass of the user's, or a name of long ago.
        writer = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        loader = "AutoModelFor" + (writer if generates else loader.rpartition("For")[2])
    # Written out, attention exports in every release of PyTorch, and TensorRT fuses it.
    where = where | {"attn_implementation": "eager"} if generates else where
    if adapter:  # Its head may be of another size than the base's, which it then replaces.
        where = where | {"config": config, "ignore_mismatched_sizes": True}
    with explained(f"transformers cannot load {name}.", OWN_CODE):
        model, loading = getattr(transformers, loader).from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **where
        )
    missing = [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]
    if adapter:
        name, missing = f"{adapter.folder}, with its base,", adapter.lacking(missing)
        model = adapter.merged_into(model)
    pools_tokens = is_vector and model.main_input_name == "input_ids"
    pools_tokens = pools_tokens and not has_two_towers(type(model))
    _refuse_missing(name, model, missing, skips_pooler=pools_tokens or generates)
    return (model.base_model if is_vector and not is_bare else model).eval()


def load_processor(settings: ExportSettings, loader_name: str) -> Any:
    """Return the tokenizer or processor that a class such as `AutoTokenizer` loads."""
    is_tokenizer = loader_name == "AutoTokenizer"
    name, where = _holding(settings, TOKENIZER_FILES if is_tokenizer else PROCESSOR_FILES)
    if is_tokenizer:
        optional_file(name, TOKENIZER_FILES[0], where["revision"])
    way_out = "Save its processor or tokenizer in the same folder, with save_pretrained."
    with explained(f"transformers cannot load the processor of {name}.", way_out):
        processor = getattr(transformers, loader_name).from_pretrained(name, **where)
    if is_tokenizer:
        _refuse_empty(name, processor)
    return processor


def is_sentence_transformer(settings: ExportSettings) -> bool:
    """Return whether the model is an embedder that sentence-transformers saved."""
    return _saved_as(settings) == EMBEDDER


def is_cross_encoder(settings: ExportSettings) -> bool:
    """Return whether the model is a ranker that sentence-transformers saved."""
    return _saved_as(settings) == CROSS_ENCODER


def load_sentence_transformer(settings: ExportSettings) -> Any:
    """Return the model as a `SentenceTransformer`."""
    return _in_sentence_transformers(settings, EMBEDDER)


def load_cross_encoder(settings: ExportSettings) -> Any:
    """Return the model as a `CrossEncoder`."""
    return _in_sentence_transformers(settings, CROSS_ENCODER)


def _holding(settings: ExportSettings, files: Iterable[str]) -> tuple[str, dict[str, Any]]:
    """The model's location; for an adapter that has none of these files, that of its base."""
    name, where = location(settings)
    base = adapter_base(name, settings.revision)
    if base is None or any(Path(name, file).exists() for file in files):
        return name, where
    return base[0], where | {"revision": base[1]}


def _adapter(settings: ExportSettings) -> Adapter | None:
    name, _ = location(settings)
    return Adapter(name) if adapter_base(name, settings.revision) else None


def _refuse_missing(name: str, model: Any, missing: Iterable[str], skips_pooler: bool) -> None:
    idle = (*FOR_TRAINING, "pooler") if skips_pooler else FOR_TRAINING
    if needed := sorted(key for key in missing if not any(word in key for word in idle)):
        raise TrtforgeError(
            f"{name} has no weights for {listed(needed)}, which a {type(model).__name__} needs, "
            "and which would be left random.",
            "Give a checkpoint that was trained with these layers. To run the model without "
            "them, wrap it in a function of your own, and set `source: module:function`.",
        )


def _refuse_empty(name: str, tokenizer: Any) -> None:
    """With no files to read, transformers makes a tokenizer that knows only its special tokens."""
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
        raise TrtforgeError(
            f"the tokenizer of {name} has no vocabulary, as its files are missing.",
            "Save the tokenizer in the model's folder. For a model on the hub, check the network.",
        )


def _saved_as(settings: ExportSettings) -> str | None:
    """The class of sentence-transformers that must run the model, if one must."""
    name, where = location(settings)
    commit = where["revision"]
    config = optional_json(name, "config.json", commit) or {}
    architecture, labels = (config.get("architectures") or [""])[0], config.get("id2label", ())
    is_classifier = architecture.endswith("ForSequenceClassification")
    try:
        modules = optional_json(name, MODULES, commit)
    except TrtforgeError:
        # Without its modules, an embedder or a ranker would still answer, and wrongly.
        has_head = "For" in architecture and not architecture.endswith("ForMaskedLM")
        is_embedder = "vocab_size" in config and not (has_head or GENERATES.search(architecture))
        if commit is None or is_embedder or (is_classifier and len(labels) == 1):
            raise
        return None
    if modules is None:
        is_marked = any(key in config for key in CROSS_ENCODER_KEYS)
        return CROSS_ENCODER if is_marked and is_classifier and len(labels) == 1 else None
    own = optional_json(name, LIBRARY_CONFIG, commit) or {}
    saved_as = own.get("model_type", EMBEDDER)
    if saved_as not in (EMBEDDER, CROSS_ENCODER):
        raise TrtforgeError(
            f"{name} is a {saved_as}, and of sentence-transformers' models `hf:` takes a "
            f"{EMBEDDER} or a {CROSS_ENCODER}.",
            OWN_CODE,
        )
    is_plain = len(modules) == 1 and not own.get("default_prompt_name")
    if saved_as == CROSS_ENCODER and is_plain and is_classifier and len(labels) != 1:
        return None  # It is an ordinary classifier.
    return saved_as


def _in_sentence_transformers(settings: ExportSettings, class_name: str) -> Any:
    name, where = location(settings)
    modules = optional_json(name, MODULES, where["revision"]) or []
    way_out = "Run: pip install 'trtforge[hf]'"
    with explained(f"{name} needs the library sentence-transformers.", way_out):
        import sentence_transformers
    with explained(f"sentence-transformers cannot load {name}.", OWN_CODE):
        _check_modules(name, modules, where["revision"])
        model = getattr(sentence_transformers, class_name)(
            name, device="cpu", model_kwargs={"dtype": torch.float32}, **where
        )
        network, folder = model[0].auto_model, modules[0]["path"] if modules else ""
        if getattr(network, "peft_config", None):
            merge_in_place(network)
        else:  # The library does not say which weights it left random.
            _, loading = type(network).from_pretrained(
                name, config=network.config, subfolder=folder, output_loading_info=True, **where
            )
            _refuse_missing(name, network, loading["missing_keys"], class_name == EMBEDDER)
    if model.tokenizer is not None:
        _refuse_empty(name, model.tokenizer)
    return model.float().eval()


def _check_modules(name: str, modules: list[dict[str, Any]], commit: str | None) -> None:
    """The first must be a transformer, and each file that holds settings must be at hand."""
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds and kinds[0] != "Transformer":
        raise TrtforgeError(
            f"{name} starts with a {kinds[0]} module, and `hf:` takes those of "
            "sentence-transformers' models that start with a Transformer.",
            OWN_CODE,
        )
    for kind, module in zip(kinds, modules, strict=True):
        files = {"Transformer": ["sentence_bert_config.json", TOKENIZER_FILES[0]], "Normalize": []}
        for file in files.get(kind, ["config.json"]):
            optional_file(name, str(PurePosixPath(module["path"], file)), commit)
