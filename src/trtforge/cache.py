"""A per-user store for things that only save time. A damaged entry counts as absent."""

import contextlib
import os
from pathlib import Path

from trtforge.stored import digest, sha256, write_atomically

CHECKSUM_BYTES = 64


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtforge"


def read(kind: str, key: object) -> bytes | None:
    try:
        stored = (folder() / kind / digest(key)).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if sha256(content).encode() == checksum else None


def write(kind: str, key: object, content: bytes) -> None:
    # A serving machine may have no home folder that it can write to.
    with contextlib.suppress(OSError):
        write_atomically(folder() / kind / digest(key), sha256(content).encode() + content)
