"""Running one of a project's stage scripts."""

import os
import runpy
import shutil
import tempfile
from pathlib import Path

from trtforge.errors import TrtforgeError
from trtforge.inputs import existing_file
from trtforge.project.cell import Cell
from trtforge.project.layout import scratch


def run_script(script: Path, cell: Cell) -> None:
    """Call the script's `main(cell)`, with its temporary files in the project."""
    shutil.rmtree(scratch())
    folder, usual = scratch(), tempfile.tempdir
    tempfile.tempdir = str(folder)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        runpy.run_path(str(existing_file(script, "the stage script")))["main"](cell)
    except TrtforgeError as error:
        raise cell.blamed(error) from error
    finally:
        tempfile.tempdir = usual
        shutil.rmtree(folder, ignore_errors=True)
