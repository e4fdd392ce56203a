"""One lock per GPU, so that nothing of ours runs on it while an engine is being timed."""

import fcntl
import math
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Not $TMPDIR: every user and project on the machine must find the same file.
FOLDER = Path("/tmp")
# Far longer than loading any engine takes. Work that has a known length is added to it.
HANG_S = 900


@contextmanager
def gpu_lock(bus_id: str, exclusive: bool, seconds: float = 0) -> Iterator[None]:
    """With `seconds`, the process ends if it holds the lock for longer: it is taken to hang."""
    path = FOLDER / f"trtforge-gpu-{bus_id.replace(':', '-')}.lock"
    # O_CREAT is refused on another user's file in a shared folder.
    descriptor = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        if seconds:
            signal.alarm(math.ceil(seconds))
        yield
    finally:
        if seconds:
            signal.alarm(0)
        os.close(descriptor)
