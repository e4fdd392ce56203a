"""Locks for each GPU, so that nothing of ours runs on it while an engine is being timed."""

import fcntl
import math
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from pathlib import Path

# Not $TMPDIR: every user and project on the machine must find the same file.
FOLDER = Path("/tmp")
# Far longer than loading any engine takes. Work that has a known length is added to it.
HANG_S = 900
# One file stands for any use of the GPU, and the other for running kernels on it.
SUFFIXES = (".lock", "-kernels.lock")


class Use(Enum):
    """What a process does with a GPU, and so how it holds each of the two files."""

    LOAD = (fcntl.LOCK_SH,)
    """Loading an engine, which is nearly all compiling on the CPU."""
    RUN = (fcntl.LOCK_SH, fcntl.LOCK_SH)
    COMPARE = (fcntl.LOCK_SH, fcntl.LOCK_EX)
    """Timing for a search. Others may load meanwhile, which delays some of the launches."""
    TIME = (fcntl.LOCK_EX,)
    """Timing for a report, with the GPU to itself."""


@contextmanager
def gpu_lock(bus_id: str, use: Use, seconds: float = 0) -> Iterator[None]:
    """With `seconds`, the process ends if it holds the lock for longer: it is taken to hang."""
    with ExitStack() as held:
        for suffix, mode in zip(SUFFIXES, use.value, strict=False):
            path = FOLDER / f"trtforge-gpu-{bus_id.replace(':', '-')}{suffix}"
            # O_CREAT is refused on another user's file in a shared folder.
            descriptor = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
        if seconds:
            signal.alarm(math.ceil(seconds))
            held.callback(signal.alarm, 0)
        yield
