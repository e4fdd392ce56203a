"""What a function of the user's rests on.

Its imports are read from its source. Those that only running it shows, through `sys.path` or
`importlib`, are noted by the stage in its output, and the next probe looks whether they changed.
"""

import functools
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from trtforge import usercode
from trtforge.errors import TrtforgeError
from trtforge.inputs import existing
from trtforge.project.checksums import Checksums
from trtforge.project.imports import imported_files, imported_names
from trtforge.stored import digest, sha256

RECORD = "imports.json"


def code_checksums(
    reference: str, depends_on: Sequence[str], checksums: Checksums
) -> dict[str, str]:
    """Its module, those beside it that it imports, the libraries that they do, and `depends_on`."""
    if not usercode.is_reference(reference):
        raise TrtforgeError(f'"{reference}" is not of the form module:function.')
    module = reference.split(":")[0]
    files = imported_files(module, Path())
    read = checksums.of([*files, *(existing(path, "a dependency") for path in depends_on)])
    if files:
        return read | _libraries(files)
    spec = importlib.util.find_spec(module.split(".")[0])
    if spec is None or spec.origin is None:
        expected = f"{module.replace('.', '/')}.py"
        raise TrtforgeError(
            f'cannot find the module "{module}".', f"Put {expected} in the project."
        )
    root = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    files = imported_files(module, root, installed=True)
    return read | _libraries(files) | {module: digest(list(checksums.of(files).values()))}


def note_files_run(key: dict[str, Any], out: Path) -> None:
    """After a stage: write down the user's files that it ran, and that its key does not cover."""
    ran = [_portable(file) for file in usercode.take_files_run()]
    if hidden := [file for file in ran if str(file) not in key.get("files", ())]:
        record = {
            "stamp": key.get("imports", ""),
            "files": list(map(str, hidden)),
            "state": _state(hidden),
        }
        (out / RECORD).write_text(json.dumps(record, indent=1) + "\n")


def imports_stamp(outputs: Iterable[Path]) -> str:
    """For a key: what it held when these were made, unless a file that they ran has changed."""
    for file in (folder / RECORD for folder in outputs):
        if file.is_file():
            record = json.loads(file.read_bytes())
            now = _state(list(map(Path, record["files"])))
            return record["stamp"] if now == record["state"] else now
    return ""


def _state(files: Sequence[Path]) -> str:
    there = [file for file in files if file.is_file()]
    return digest([{str(file): sha256(file) for file in there}, _libraries(there)])


def _portable(file: Path) -> Path:
    """From the project's folder, so that a clone elsewhere finds its own copy."""
    return Path(os.path.relpath(file)) if file.is_relative_to(Path.cwd().parent) else file


def _libraries(files: Sequence[Path]) -> dict[str, str]:
    names = {name.split(".")[0] for file in files for name in imported_names(file)}
    foreign = names - sys.stdlib_module_names - {"trtforge", *(file.stem for file in files)}
    found = {library for name in foreign for library in _libraries_by_module().get(name, ())}
    return {f"library {name}": metadata.version(name) for name in sorted(filter(None, found))}


@functools.cache
def _libraries_by_module() -> Any:
    return metadata.packages_distributions()
