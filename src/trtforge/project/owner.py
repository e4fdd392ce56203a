"""One run at a time in a project. DVC's own locks let two take turns, stage by stage."""

import fcntl
import os
import signal
import time
from pathlib import Path

import psutil

from trtforge.core.errors import TrtforgeError
from trtforge.core.orphans import die_with_parent
from trtforge.project.layout import MODELS

OWNER = MODELS / ".owner"


def claim_project(pid: int) -> None:
    """Make this process the project's owner, until it ends."""
    MODELS.mkdir(exist_ok=True)
    with OWNER.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        refuse_if_owned(Path(), pid)
        file.truncate(0)
        file.write(identity(pid))


def refuse_if_owned(project: Path, ours: int = 0) -> None:
    """Stop if a process other than `ours` is at work in the project."""
    owner = (project / OWNER).read_text() if (project / OWNER).exists() else ""
    pid = owner.partition(" ")[0]
    if pid.isdecimal() and int(pid) != ours and owner == identity(int(pid), project):
        raise TrtforgeError(
            f"another run is at work in this project (process {pid}).",
            "Wait for it to end. To queue runs, use `dvc exp run --queue`. "
            f"If that process is neither DVC nor trtforge, delete {project / OWNER}.",
        )


def serve_dvc() -> int | None:
    """Claim the project for the DVC process that started this stage, and end when it does.

    Return that process's id, or None if DVC did not start this one.
    """
    if "DVC_ROOT" not in os.environ:
        return None
    parent = dvc = psutil.Process(os.getppid())
    die_with_parent(parent.pid)
    # Some shells, such as the one that DVC uses when SHELL is unset, stay between it and us.
    while "-c" in (words := dvc.cmdline()) and "trtforge stage" in words[-1]:
        dvc = psutil.Process(dvc.ppid())
    # DVC keeps a stage in its own process group. Any other parent adopted it when DVC was killed,
    # and, being init or the like, would own the project for good.
    if os.getpgid(dvc.pid) != os.getpgrp():
        raise TrtforgeError("the run that started this stage has ended.", "Run `dvc repro` again.")
    claim_project(dvc.pid)
    stage = os.getpid()
    if dvc is not parent and os.fork() == 0:
        try:
            die_with_parent(stage)
            while identity(dvc.pid):
                time.sleep(0.05)
            os.kill(stage, signal.SIGKILL)
        finally:
            os._exit(0)
    return dvc.pid


def identity(pid: int, project: Path = Path()) -> str:
    """Return a name for a live process, or "" if it has ended.

    The name differs for a later process with the same id, and in a copy of the project.
    """
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return ""
        started = process.create_time() - psutil.boot_time()  # Setting the clock moves both.
    except psutil.Error:
        return ""
    return f"{pid} {started:.2f} {(project / MODELS).stat().st_ino}"
