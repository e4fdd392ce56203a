"""What the source of a function of the user's shows that it rests on.

What only running it shows is in `trtforge.project.reads`.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from trtforge.core import usercode
from trtforge.core.errors import TrtforgeError
from trtforge.core.stored import digest
from trtforge.project.checksums import Checksums
from trtforge.project.imports import imported_files
from trtforge.project.libraries import imported_libraries, versions_with_delegates


def project_modules(reference: str) -> list[Path]:
    """Return the files in the project of the function's module, and of those that it imports."""
    if not usercode.is_reference(reference):
        raise TrtforgeError(f'"{reference}" is not of the form module:function.')
    return imported_files(reference.split(":")[0], Path())


def outside_code(reference: str, checksums: Checksums) -> dict[str, str]:
    """Return the versions of the libraries that a function imports.

    If the function is itself installed, the checksum of its code is added.
    """
    if files := project_modules(reference):
        return library_versions(files)
    module = reference.split(":")[0]
    spec = importlib.util.find_spec(module.split(".")[0])
    if spec is None or spec.origin is None:
        expected = f"{module.replace('.', '/')}.py"
        raise TrtforgeError(
            f'cannot find the module "{module}".', f"Put {expected} in the project."
        )
    root = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    files = imported_files(module, root, installed=True)
    return library_versions(files) | {reference: digest(list(checksums.of(files).values()))}


def library_versions(files: Sequence[Path]) -> dict[str, str]:
    """Return the versions of the libraries that these modules of the user's import."""
    return versions_with_delegates(imported_libraries(files, [file.stem for file in files]))
