"""The files that a Python module imports, found without running it."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from trtforge.core import cache
from trtforge.core.stored import sha256

LIBRARY = Path(__file__).parents[1]
# These only offer public names, which no stage's work uses.
FACADES = ("trtforge", "trtforge.project")


def imported_files(module: str, root: Path, installed: bool = False) -> list[Path]:
    """Return a module's file under `root`, and the files there that it imports, transitively.

    Beside an installed package lies every other, so then only its own files count.
    """
    found: set[Path] = set()
    seen, pending, read = set[str](), [module], _module
    if root == LIBRARY.parent and module.split(".")[0] == LIBRARY.name:
        read = _own_module
    while pending:
        name = pending.pop()
        foreign = installed and name.split(".")[0] != module.split(".")[0]
        if name in seen or not name or foreign:
            continue
        seen.add(name)
        files, imports = read(name, root)
        found.update(files)
        pending += [*imports, name.rpartition(".")[0]]
    return sorted(found, key=lambda file: file.parts)


def _module(name: str, root: Path) -> tuple[list[Path], list[str]]:
    """The files that a name stands for, and the names that they import."""
    stem = root.joinpath(*name.split("."))
    files = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
    read = [] if name in FACADES else files
    return files, [n for file in read for n in _imports(file.read_bytes(), file.relative_to(root))]


# Every stage's key walks trtforge's own modules, which do not change under a running process.
_own_module = functools.cache(_module)


def _imports(source: bytes, file: Path) -> list[str]:
    return [
        ".".join([*(file.parts[:-level] if level else ()), name]) for level, name in _parse(source)
    ]


@functools.cache
def _parse(source: bytes) -> list[tuple[int, str]]:
    """Each imported name, after the number of dots that make it relative."""
    known = _own_imports().get(sha256(source))
    return _parse_anew(source) if known is None else known


@functools.cache
def _own_imports() -> dict[str, list[tuple[int, str]]]:
    """Those of trtforge's own files, by their checksums. Parsing them would slow every probe."""
    sources = {sha256(source := file.read_bytes()): source for file in LIBRARY.rglob("*.py")}
    if stored := cache.read("imports", sorted(sources)):
        return json.loads(stored)
    found = {checksum: _parse_anew(source) for checksum, source in sources.items()}
    cache.write("imports", sorted(sources), json.dumps(found).encode())
    return found


def _parse_anew(source: bytes) -> list[tuple[int, str]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError:  # The stage that imports it reports this.
        return []
    names = []
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            names += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = f"{node.module}." if node.module else ""
            names += [(node.level, base + alias.name) for alias in node.names]
    return names


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


def imported_names(file: Path) -> list[str]:
    """Return the modules that a file imports by their full names, or names to `importlib`."""
    source = file.read_bytes()
    by_name = re.findall(rb"""(?:import_module|__import__)\(\s*["'](\w[\w.]*)""", source)
    absolute = [name for level, name in _parse(source) if not level]
    return [*absolute, *(name.decode() for name in by_name)]
