"""The dataset stage of one module of a program, whose samples were recorded."""

import shutil
from pathlib import Path

from trtforge.core.config.fields import Settings


class RecordedSettings(Settings):
    """The folder of the recorded calls."""

    data: Path


def run(settings: RecordedSettings, *, out: Path) -> None:
    """Copy the sample sets."""
    shutil.copytree(settings.data, out, dirs_exist_ok=True, copy_function=shutil.copyfile)
