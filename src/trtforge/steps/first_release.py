"""`auto` in a project made by the first release, whose dvc.yaml has no search stage."""

import shutil
from pathlib import Path
from typing import Any

from trtforge.steps import search

INPUTS = ("prepared", "calibration", "support")


def pass_on(prepared: Path, calibration: Path, support: Path, out: Path) -> None:
    """There the build stage reads nothing but the lower stage's folder."""
    for folder, name in zip((prepared, calibration, support), INPUTS, strict=True):
        shutil.copytree(folder, out / name, copy_function=shutil.copyfile)


def search_first(
    settings: dict[str, Any], fingerprint: str, batch: int, lowered: Path, out: Path
) -> None:
    """Do the search stage's work, from the folders that were passed on."""
    folders = {name: lowered / name for name in INPUTS}
    search.run(
        search.SearchSettings(**settings, fingerprint=fingerprint), batch, **folders, out=out
    )
