"""Ending a process with its parent. Every stage imports this, so it imports next to nothing."""

import ctypes
import os
import signal

PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent goes, so that no orphan keeps writing."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It went before we asked.
        os._exit(1)
