"""Taking away a report and a package that no longer describe the project."""

import shutil

from trtforge.project.dvc_adapter.lockfile import withdraw
from trtforge.project.layout import PACKAGE, REPORT_FILES, REPORTS, STALE

NOTICE = b"Nothing is current: the project has changed, and no run has got this far since.\n"


def withdraw_report() -> None:
    """Take both away, so that a run that stops early leaves none that describes other inputs."""
    shutil.rmtree(PACKAGE, ignore_errors=True)
    for name in reversed(REPORT_FILES):
        if (REPORTS / name).exists():
            STALE.mkdir(exist_ok=True)
            (REPORTS / name).replace(STALE / name)
    withdraw("report", REPORTS / REPORT_FILES[0], NOTICE)
    withdraw("package", PACKAGE, NOTICE, inside_as="contents.txt")
