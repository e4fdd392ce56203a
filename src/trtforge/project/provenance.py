"""The files that each model was made from, for the report and its bundles."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtforge.core.inputs import files_under
from trtforge.project.layout import SCRIPTS

if TYPE_CHECKING:
    from trtforge.project.context import Context

SHA256 = re.compile("[0-9a-f]{64}")


def declared_source(context: "Context", model: str) -> dict[str, Any]:
    """Return a model's source, revision and files, from the key of its export."""
    from trtforge.project import Cell

    key = context.earlier_keys[str(Cell(model).key("export"))]
    paths = [file for name in key["files"] for file in files_under(Path(name))]
    files = {str(file): context.checksums.file(file) for file in paths}
    settings = key["settings"]
    return {"name": settings["source"], "revision": settings.get("revision"), "files": files}


def files_read_by_export(model: str) -> dict[str, str]:
    """Return the checksums of the files that a `module:function` read to make the model."""
    from trtforge.project import Cell
    from trtforge.project.reads import RECORD, Reads

    record = Cell(model).export / RECORD
    reads = Reads.parse(record.read_bytes()) if record.exists() else None
    paths = reads.paths if reads else {}
    # PyTorch's exporter reads the source of every caller, the stage's script among them.
    paths.pop(str(SCRIPTS / "export.py"), None)
    return {path: state for path, state in paths.items() if SHA256.fullmatch(state)}
