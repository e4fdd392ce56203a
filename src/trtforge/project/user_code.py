"""What a function of the user's rests on."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from trtforge import usercode
from trtforge.errors import TrtforgeError
from trtforge.inputs import existing
from trtforge.project.checksums import Checksums
from trtforge.project.imports import imported_files
from trtforge.stored import digest


def code_checksums(
    reference: str, depends_on: Sequence[str], checksums: Checksums
) -> dict[str, str]:
    """Its module, those beside it that it imports, and `depends_on`."""
    if not usercode.is_reference(reference):
        raise TrtforgeError(f'"{reference}" is not of the form module:function.')
    module = reference.split(":")[0]
    files = imported_files(module, Path())
    read = checksums.of([*files, *(existing(path, "a dependency") for path in depends_on)])
    if files:
        return read
    spec = importlib.util.find_spec(module.split(".")[0])
    if spec is None or spec.origin is None:
        expected = f"{module.replace('.', '/')}.py"
        raise TrtforgeError(
            f'cannot find the module "{module}".', f"Put {expected} in the project."
        )
    root = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    installed = checksums.of(imported_files(module, root, installed=True))
    return read | {module: digest(list(installed.values()))}
