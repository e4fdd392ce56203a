"""One `dvc repro` at a time in a project. DVC's own locks let two take turns, stage by stage."""

import fcntl
import os
from pathlib import Path

from trtforge.errors import TrtforgeError
from trtforge.project.layout import MODELS

OWNER = MODELS / ".owner"


def claim_project() -> None:
    """Make the DVC process that started this stage the project's owner, until it ends."""
    if "DVC_ROOT" not in os.environ:
        return
    # DVC keeps a stage in its own process group. Any other parent adopted it when DVC was killed,
    # and, being init or the like, would own the project for good.
    if os.getpgid(os.getppid()) != os.getpgrp():
        raise TrtforgeError("the run that started this stage has ended.", "Run `dvc repro` again.")
    MODELS.mkdir(exist_ok=True)
    with OWNER.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        owner, ours = file.read(), _identity(str(os.getppid()))
        pid = owner.partition(" ")[0]
        if owner and owner != ours and owner == _identity(pid):
            raise TrtforgeError(
                f"another run is at work in this project (process {pid}).",
                "Wait for it to end. To queue runs, use `dvc exp run --queue`. "
                f"If that process is not DVC, delete {OWNER}.",
            )
        file.truncate(0)
        file.write(ours)


def _identity(pid: str) -> str:
    """A live process, told apart from a later one of its number, and from a copy of its project."""
    try:
        state, *fields = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ""
    return "" if state == "Z" else f"{pid} {fields[18]} {MODELS.stat().st_ino}"
