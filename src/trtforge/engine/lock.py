"""One lock per GPU, so that nothing of ours runs on it while an engine is being timed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Not $TMPDIR: every user and project on the machine must find the same file.
FOLDER = Path("/tmp")


@contextmanager
def gpu_lock(bus_id: str, exclusive: bool) -> Iterator[None]:
    path = FOLDER / f"trtforge-gpu-{bus_id.replace(':', '-')}.lock"
    # O_CREAT is refused on another user's file in a shared folder.
    descriptor = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
