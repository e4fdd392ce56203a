"""The files that a Python module imports, found without running it."""

import ast
import functools
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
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
    seen, pending = set[str](), [module]
    while pending:
        name = pending.pop()
        foreign = installed and name.split(".")[0] != module.split(".")[0]
        if name in seen or not name or foreign:
            continue
        seen.add(name)
        files, imports = _module(name, root)
        found.update(files)
        pending += [*imports, name.rpartition(".")[0]]
    return sorted(found, key=lambda file: file.parts)


@functools.cache
def own_imported_files(module: str) -> frozenset[Path]:
    """Return the same for one of trtforge's modules, which do not change under a process."""
    seen, pending = set[str](), _own_modules([module])
    while pending:
        seen.add(name := pending.pop())
        pending |= _own_imported(name) - seen
    return frozenset(map(_own_files().__getitem__, seen))


def _module(name: str, root: Path) -> tuple[list[Path], list[str]]:
    """The files that a name stands for, and the names that they import."""
    stem = root.joinpath(*name.split("."))
    files = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
    read = [] if name in FACADES else files
    return files, [n for file in read for n in _imports(file.read_bytes(), file.relative_to(root))]


@functools.cache
def _own_imported(module: str) -> set[str]:
    return _own_modules(_module(module, LIBRARY.parent)[1])


def _own_modules(names: Iterable[str]) -> set[str]:
    """Those of trtforge's modules that these names are, or lie in."""
    paths = (itertools.accumulate(name.split("."), "{}.{}".format) for name in names)
    return {name for path in paths for name in path if name in _own_files()}


@functools.cache
def _own_files() -> dict[str, Path]:
    """The file of each of trtforge's modules."""
    stems = {
        file: file.relative_to(LIBRARY.parent).with_suffix("") for file in LIBRARY.rglob("*.py")
    }
    return {".".join(stem.parts).removesuffix(".__init__"): file for file, stem in stems.items()}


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
    sources = {sha256(source := file.read_bytes()): source for file in _own_files().values()}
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
