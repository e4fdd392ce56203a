"""Models on the Hugging Face hub, each at the commit that this machine first saw."""

import importlib
from pathlib import Path

from trtforge.core.errors import TrtforgeError, explained


def hub_file(source: str, revision: str | None) -> Path:
    """The cached file that stands for a hub model. Its folder is named for the commit.

    The hub is asked only when nothing is cached, so a project does not move under its user.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    scheme, name = source.split(":", 1)
    file = "model.safetensors" if scheme == "timm" else "config.json"
    way_out = (
        "Check the name, the `revision` and the network. A private model needs `hf auth login`."
    )
    with explained(f"cannot download {source}.", way_out):
        repository = name if scheme == "hf" else _timm_repository(name)
        cached = try_to_load_from_cache(repository, file, revision=revision)
        return Path(
            cached
            if isinstance(cached, str)
            else hf_hub_download(repository, file, revision=revision)
        )


def _timm_repository(name: str) -> str:
    if "." in name:
        return f"timm/{name}"
    timm = importlib.import_module("timm")  # By name, so that it is in no other source's key.

    if not timm.is_model_pretrained(name):
        raise TrtforgeError(f'timm has no pretrained "{name}".', "See timm.list_pretrained().")
    return timm.get_pretrained_cfg(name).hf_hub_id
