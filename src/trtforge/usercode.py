"""Functions that users name as `module:function`."""

import functools
import importlib
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtforge.errors import TrtforgeError, explained, nearest

REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
RESERVED = ("timm:", "hf:", "sample:")


_watched: list[set[str]] = []


def is_reference(text: str) -> bool:
    """Whether a value of `params.yaml` names a function."""
    return REFERENCE.fullmatch(text) is not None and not text.startswith(RESERVED)


def load_function(reference: str) -> Callable[..., Any]:
    """Import from the working folder, or from an installed package."""
    module_name, name = reference.split(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    _watch()
    way_out = f"Check that `python -c 'import {module_name}'` works in the project's folder."
    with explained(f'cannot import "{module_name}".', way_out):
        module = importlib.import_module(module_name)
    function = getattr(module, name, None)
    if not callable(function):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise TrtforgeError(f'"{module_name}" has no function "{name}".', nearest(name, public))
    return function


def take_files_run() -> list[Path]:
    """The user's files that have run since a function was loaded, however they were found."""
    names = _watched[0].copy() if _watched else set()
    for seen in _watched:
        seen.clear()
    found = {Path(name).resolve() for name in names if name.endswith(".py")}
    return sorted(
        file
        for file in found
        if file.is_file() and not {"site-packages", "dist-packages"} & {*file.parts}
        if not any(map(file.is_relative_to, (Path(__file__).resolve().parent, *_python_folders())))
    )


@functools.cache
def _python_folders() -> list[Path]:
    return [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")]


def _watch() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            _watched[0].add(getattr(arguments[0], "co_filename", ""))

    if not _watched:
        _watched.append(set())
        sys.addaudithook(hear)
