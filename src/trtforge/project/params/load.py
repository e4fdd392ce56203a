"""Reading `params.yaml` as DVC does, with errors that give the path of the key."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML

from trtforge.core.config.fields import UnknownKey
from trtforge.core.errors import TrtforgeError, explained
from trtforge.project.params.schema import Params


def load_params(file: Path) -> Params:
    """Read and check the file."""
    way_out = "It must be YAML, saved as UTF-8. `trtforge init DIR` writes an example."
    with explained(f"cannot read {file}.", way_out):
        document = YAML(typ="safe", pure=True).load(file.read_text(encoding="utf-8-sig"))
    return checked_params(document, str(file))


def checked_params(document: Any, name: str) -> Params:
    """Return parameters made from plain values. An error lists every problem, under `name`."""
    try:
        return Params.model_validate(document)
    except ValidationError as error:
        problems = dict.fromkeys(map(_describe, error.errors()))
        raise TrtforgeError(f"{name} is not valid.", *problems) from None


def _describe(problem: Any) -> str:
    path = [str(part) for part in problem["loc"] if "[" not in str(part)]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        path.append(cause.key)
    if cause is not None:
        text = str(cause)
    elif problem["type"] == "missing":
        text = "this key is required"
    elif problem["type"] == "too_short":
        text = "it is empty. Give at least one"
    elif problem["type"] == "list_type":
        text = f"it must be a list. Write [{problem['input']}]"
    elif problem["type"] in ("model_type", "dict_type"):
        text = f"it must be a block of `key: value` lines, not {problem['input']!r}"
    else:
        text = f"{problem['msg'].replace('Input should', 'it must')}, not {problem['input']!r}"
    return f"  {'.'.join(path) or 'top level'}: {text}{'' if text[-1] in '.?' else '.'}"
