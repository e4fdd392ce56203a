"""Running one of a project's stage scripts."""

import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import existing_file
from trtforge.core.stored import sha256
from trtforge.project.cell import Cell
from trtforge.project.declared import PIPELINE
from trtforge.project.layout import scratch
from trtforge.project.unchanged import changed


def run_script(script: Path, cell: Cell) -> None:
    """Call the script's `main(cell)`, with its temporary files in the project."""
    shutil.rmtree(scratch())
    folder, usual = scratch(), tempfile.tempdir
    tempfile.tempdir = str(folder)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        _check_script(existing_file(script, "the stage script"), cell)
        runpy.run_path(str(script))["main"](cell)
    except TrtforgeError as error:
        raise cell.blamed(error) from error
    finally:
        tempfile.tempdir = usual
        shutil.rmtree(folder, ignore_errors=True)


def _check_script(script: Path, cell: Cell) -> None:
    """A script is read once, just after this, so a later edit does not bear on the result."""
    stage = PIPELINE.get(script.stem)
    if stage and script == stage.script and (key := stage.key_file(cell)).is_file():
        expected = json.loads(key.read_bytes()).get("script")
        if expected and expected != sha256(script):
            raise changed(script)
