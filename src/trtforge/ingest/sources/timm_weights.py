"""Where the pretrained weights of a `timm:` source are."""

import importlib
import json
from importlib import metadata
from pathlib import Path

from trtforge.core import cache
from trtforge.core.errors import TrtforgeError, explained
from trtforge.ingest.sources.hub import CHECK_THE_NAME, cached_file, first_file

ON_THE_HUB, IN_A_FOLDER = ("hf-hub:", "hf_hub:"), "local-dir:"
USUAL_FILES = ("model.safetensors", "pytorch_model.bin")


def weights_file(name: str, revision: str | None) -> Path | None:
    """Return the cached weights, in a folder that is named for their commit.

    The result is None for the few models that timm downloads from an address of its own.
    """
    if name.startswith(ON_THE_HUB):
        named, _, own_revision = name.partition(":")[2].partition("@")
        config = first_file(named, ["config.json"], revision or own_revision or None)
        return first_file(named, USUAL_FILES, config.parent.name)
    with explained(f"cannot download timm:{name}.", CHECK_THE_NAME):
        if usual := cached_file(f"timm/{name}", USUAL_FILES[0], revision):
            return usual
        repository, files = _on_the_hub(name)
    if repository:
        return first_file(repository, files, revision)
    if revision:
        raise TrtforgeError(f'the weights of "{name}" are not on the hub.', "Remove `revision`.")
    return None


def _on_the_hub(name: str) -> tuple[str | None, list[str]]:
    """The repository and its files of weights. They are stored, as timm takes seconds to import."""
    key = [name, metadata.version("timm")]
    if (stored := cache.read("timm weights", key)) is None:
        timm = importlib.import_module("timm")  # By name, so that it is in no other source's key.
        if not timm.is_model_pretrained(name):
            raise TrtforgeError(f'timm has no pretrained "{name}".', "See timm.list_pretrained().")
        config, files = timm.get_pretrained_cfg(name), list(USUAL_FILES)
        if own := config.hf_hub_filename:
            safe = own.replace("pytorch_model.bin", USUAL_FILES[0]).replace(".bin", ".safetensors")
            files = [safe, own]
        stored = json.dumps([config.hf_hub_id, files]).encode()
        cache.write("timm weights", key, stored)
    repository, files = json.loads(stored)
    return repository, files
