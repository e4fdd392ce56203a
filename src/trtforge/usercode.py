"""Functions that users name as `module:function`."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtforge.errors import TrtforgeError, explained, nearest

REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
RESERVED = ("timm:", "hf:", "sample:")


def is_reference(text: str) -> bool:
    return REFERENCE.fullmatch(text) is not None and not text.startswith(RESERVED)


def load_function(reference: str) -> Callable[..., Any]:
    """Import from the working folder, or from an installed package."""
    module_name, name = reference.split(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    way_out = f"Check that `python -c 'import {module_name}'` works in the project's folder."
    with explained(f'cannot import "{module_name}".', way_out):
        module = importlib.import_module(module_name)
    function = getattr(module, name, None)
    if not callable(function):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise TrtforgeError(f'"{module_name}" has no function "{name}".', nearest(name, public))
    return function
