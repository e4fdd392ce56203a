"""Functions that users name as `module:function`."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from trtforge.core.errors import TrtforgeError, explained, nearest
from trtforge.core.tracing.watch import watching

REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
RESERVED = ("timm:", "hf:", "sample:")
PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def is_reference(text: str) -> bool:
    """Whether a value of `params.yaml` names a function."""
    return REFERENCE.fullmatch(text) is not None and not text.startswith(RESERVED)


def load_function(reference: str) -> Callable[..., Any]:
    """Import from the working folder, or from an installed package.

    The files that the import and each call touch are watched. A caller that goes on to run what the
    function returns, such as a generator, does so inside `watching` too.
    """
    module_name, name = reference.split(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    if _SourceFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _SourceFinder)
    way_out = f"Check that `python -c 'import {module_name}'` works in the project's folder."
    with explained(f'cannot import "{module_name}".', way_out), watching():
        module = importlib.import_module(module_name)
    function = getattr(module, name, None)
    if not callable(function):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise TrtforgeError(f'"{module_name}" has no function "{name}".', nearest(name, public))
    return functools.partial(_call, function)


def is_installed(path: Path) -> bool:
    """Whether an absolute path is part of Python, of a library or of trtforge."""
    return not PACKAGE_FOLDERS.isdisjoint(path.parts) or f"{path}/".startswith(_python_folders())


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    with watching():
        return function(*arguments)


@functools.cache
def _python_folders() -> tuple[str, ...]:
    # Not the prefixes themselves: /usr is one, and so is a project that was made a virtual one.
    names = ("bin", "conda-meta", "etc", "include", "lib", "lib64", "pyvenv.cfg", "ssl")
    folders = [Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in names]
    folders.append(Path(__file__).parents[1])
    return tuple(f"{each}/" for folder in folders for each in (folder, folder.resolve()))


class _SourceLoader(SourceFileLoader):
    def path_stats(self, path: str) -> NoReturn:
        """Refuse, so that Python neither reads nor writes cached bytecode."""
        raise OSError(path)


class _SourceFinder:
    """Has the user's modules compiled anew.

    Python takes cached bytecode for current if its source has the same size and the same time in
    whole seconds, so it could run other code than a key describes.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        is_source = spec and type(spec.loader) is SourceFileLoader
        if spec and spec.origin and is_source and not is_installed(Path(spec.origin)):
            spec.loader = _SourceLoader(name, spec.origin)
        return spec
