"""Which model an adapter of peft was trained on. The probe asks this, so it needs no PyTorch."""

from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError
from trtforge.ingest.sources.hub import ADAPTER_CONFIG, hub_commit, optional_json


def base_name(name: str) -> str | None:
    """Return the base's folder or name, as an adapter's folder has it."""
    return (_config(name) or {}).get("base_model_name_or_path")


def adapter_base(name: str, revision: str | None) -> tuple[str, str | None] | None:
    """Return the base's folder, or its name and commit. The result is None for no adapter folder.

    A `revision` is the base's, and overrules the one that the adapter names.
    """
    if (config := _config(name)) is None:
        return None
    base, file = base_name(name), Path(name, ADAPTER_CONFIG)
    way_out = f"Set base_model_name_or_path in {file} to the base's folder or its name on the hub."
    if not base:
        raise TrtforgeError(f"the adapter {name} names no base model.", way_out)
    if Path(base).is_dir():
        return base, None
    try:
        return base, hub_commit(base, revision or config.get("revision"))
    except TrtforgeError as error:
        raise TrtforgeError(
            f'the base of the adapter {name} is "{base}", which is no folder here, and cannot be '
            "downloaded.",
            error.cause,
            way_out,
        ) from error


def _config(name: str) -> dict[str, Any] | None:
    return optional_json(name, ADAPTER_CONFIG, None) if Path(name).is_dir() else None
