"""Checksums of files, folders and Python code, quick when nothing has changed."""

import ast
import functools
import hashlib
import json
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

from trtforge import cache
from trtforge.inputs import files_under

# A file changed this recently could change again with no new time stamp.
SETTLED_NS = 2 * 10**9


class Checksums:
    """Remembers each file's checksum under its inode, size and change time."""

    def __init__(self, algorithm: str = "sha256") -> None:
        self._algorithm, self._slot = algorithm, [str(Path.cwd()), algorithm]
        self._known: dict[str, str] = json.loads(cache.read("checksums", self._slot) or "{}")
        self._used: dict[str, str] = {}

    def of(self, paths: Iterable[Path]) -> dict[str, str]:
        return {str(path): self._tree(path) for path in paths}

    def save(self) -> None:
        if self._used != self._known:
            cache.write("checksums", self._slot, json.dumps(self._used).encode())

    def _tree(self, root: Path) -> str:
        total = hashlib.sha256()
        for file in files_under(root):
            total.update(json.dumps([str(file.relative_to(root)), self.file(file)]).encode())
        return total.hexdigest()

    def file(self, file: Path) -> str:
        if not file.is_file():  # A broken link, which the stage that reads it reports.
            return ""
        status = file.stat()
        times = (status.st_mtime_ns, status.st_ctime_ns)
        stamp = str((status.st_dev, status.st_ino, status.st_size, *times))
        if not (checksum := self._known.get(stamp)):
            with file.open("rb") as stream:
                checksum = hashlib.file_digest(stream, self._algorithm).hexdigest()
        if time.time_ns() - status.st_ctime_ns > SETTLED_NS:
            self._used[stamp] = checksum
        return checksum


def imported_files(module: str, root: Path, installed: bool = False) -> list[Path]:
    """A module's file under `root`, and the files there that it imports, however indirectly.

    Beside an installed package lies every other, so then only its own files count.
    """
    found: set[Path] = set()
    seen, pending = set(), [module]
    while pending:
        name = pending.pop()
        foreign = installed and name.split(".")[0] != module.split(".")[0]
        if name in seen or not name or foreign:
            continue
        seen.add(name)
        stem = root.joinpath(*name.split("."))
        for file in (stem.with_suffix(".py"), stem / "__init__.py"):
            if file.is_file():
                found.add(file)
                # trtforge's own top level only offers Engine, lazily.
                pending += _imports(file, root) if name != "trtforge" else []
        pending.append(name.rpartition(".")[0])
    return sorted(found)


@functools.cache
def _imports(file: Path, root: Path) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except SyntaxError:  # The stage that imports it reports this.
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(root).parts[: -node.level] if node.level else ()
            base = [*package, *filter(None, [node.module])]
            names += [".".join([*base, alias.name]) for alias in node.names]
    return names
