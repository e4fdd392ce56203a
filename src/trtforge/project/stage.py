"""Running one of a project's stage scripts."""

import os
import runpy
import shutil
import tempfile
from pathlib import Path

from trtforge.errors import TrtforgeError
from trtforge.inputs import existing_file
from trtforge.isolation import die_with_parent
from trtforge.project.layout import Cell, scratch
from trtforge.project.owner import claim_project


def run_stage(script: Path, cell: Cell) -> None:
    """Call the script's `main(cell)`."""
    die_with_parent()  # Killing DVC would leave this process writing under the next run.
    claim_project()
    shutil.rmtree(scratch())
    folder = scratch()
    tempfile.tempdir = str(folder)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        runpy.run_path(str(existing_file(script, "the stage script")))["main"](cell)
    except TrtforgeError as error:
        raise TrtforgeError(
            f'model "{cell.model}": {error}' if cell.model else str(error)
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
