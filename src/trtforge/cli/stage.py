"""`trtforge stage`, which dvc.yaml calls for every stage. Typer would double its start-up time."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from trtforge.core.logs import show_progress
from trtforge.project.owner import serve_dvc
from trtforge.project.run.under_dvc import run_warm

INTERRUPTED = 130


def stage(words: Sequence[str]) -> None:
    """Run the stage script that these words of a command line name, for their cell."""
    parser = argparse.ArgumentParser("trtforge stage", description="Run a stage script.")
    parser.add_argument("script", type=Path)
    parser.add_argument("--model", default="")
    parser.add_argument("--precision", default="")
    parser.add_argument("--batch", type=int, default=0)
    given = parser.parse_args(words)
    show_progress()
    try:
        _run(given.script, (given.model, given.precision, given.batch))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _run(script: Path, cell: tuple[str, str, int]) -> None:
    dvc = serve_dvc()
    if dvc and run_warm(script, cell, dvc):
        return
    from trtforge.core.isolation import isolated
    from trtforge.project.cell import Cell
    from trtforge.project.script import run_script

    if dvc:  # A fork ends at once, where Python would take seconds to put PyTorch away.
        isolated("the stage", run_script, script, Cell(*cell), quiet=False)
    else:
        run_script(script, Cell(*cell))
