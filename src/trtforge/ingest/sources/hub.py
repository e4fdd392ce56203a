"""Models on the Hugging Face hub, each at the commit that this machine first saw."""

import json
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from trtforge.core import cache
from trtforge.core.errors import TrtforgeError, explained, listed

ADAPTER_CONFIG, MODULES = "adapter_config.json", "modules.json"
CHECK_THE_NAME = (
    "Check the name, the `revision` and the network. A private model needs `hf auth login`."
)


def hub_commit(repository: str, revision: str | None) -> str:
    """Return the commit of the cached copy of a model of transformers."""
    return first_file(repository, ["config.json", MODULES, ADAPTER_CONFIG], revision).parent.name


def first_file(repository: str, files: Sequence[str], revision: str | None) -> Path:
    """Return the first of these files that a model has. Its folder is named for the commit.

    The hub is asked only when none is cached, so a project does not move under its user.
    """
    with explained(f"cannot download {repository}.", CHECK_THE_NAME):
        for find in (cached_file, _downloaded):
            for file in files:
                if found := find(repository, file, revision):
                    return found
    raise TrtforgeError(
        f"cannot download {repository}.", f"The hub has none of {listed(files)}.", CHECK_THE_NAME
    )


def cached_file(repository: str, file: str, revision: str | None) -> Path | None:
    """Return a file if it is cached, without asking the hub."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def optional_file(name: str, file: str, commit: str | None) -> Path | None:
    """Return a file of a folder or of a hub model, or None if the model surely has no such file.

    The libraries take a file that they cannot reach for one that is absent, and then go on with
    defaults, such as another pooling. Here that is an error.
    """
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    cached, key = try_to_load_from_cache(name, file, revision=commit), [name, commit, file]
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None or cache.read("absent from the hub", key) is not None:
        return None
    with explained(
        f"{file} of {name} is not cached, and the hub cannot be reached. The model's answers "
        "depend on whether it has that file.",
        "Run once with the network, or copy the whole model to a folder and give `hf:FOLDER`.",
    ):
        found = _downloaded(name, file, commit)
    if found is None:  # The hub's own cache does not learn this from a mirror.
        cache.write("absent from the hub", key, b"")
    return found


def optional_json(name: str, file: str, commit: str | None) -> Any:
    """Return the content of such a file, or None if the model has none."""
    found = optional_file(name, file, commit)
    with explained(f"cannot read {file} of {name}.", "Save or download the model again."):
        return json.loads(found.read_bytes()) if found else None


def _downloaded(repository: str, file: str, revision: str | None) -> Path | None:
    """None only where the hub answers that there is no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        if response is None or response.status_code != HTTPStatus.NOT_FOUND:
            raise
    except EntryNotFoundError:
        pass
    return None
