"""A per-user store for things that only save time. A damaged entry counts as absent."""

import fcntl
import functools
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import diskcache

from trtforge.core.stored import digest, sha256

CHECKSUM_BYTES = 64
SIZE_LIMIT = 8 * 2**30
# A serving machine may have no home folder that it can write to.
UNUSABLE = (OSError, sqlite3.Error, diskcache.Timeout)


def folder() -> Path:
    """Where the store is. It is safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtforge"


def read(kind: str, key: object) -> bytes | None:
    """What was last written under this key, if it is still there and whole."""
    with suppress(*UNUSABLE), _open() as store:
        stored = store.get(f"{kind} {digest(key)}", b"")
        checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        return content if sha256(content).encode() == checksum else None
    return None


def write(kind: str, key: object, content: bytes) -> None:
    """Keep some bytes. The oldest entries make room for them."""
    with suppress(*UNUSABLE), _open() as store:
        store.set(f"{kind} {digest(key)}", sha256(content).encode() + content)


@contextmanager
def turn(kind: str, key: object) -> Iterator[None]:
    """Hold an entry, so that of several processes that want it only the first makes it.

    Unlike the store's own locks, this one ends with its process.
    """
    with ExitStack() as held:
        with suppress(OSError):
            (folder() / "locks").mkdir(parents=True, exist_ok=True)
            file = held.enter_context((folder() / "locks" / f"{kind} {digest(key)[:3]}").open("w"))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _open() -> diskcache.Cache:
    """Use it in a `with`, which ends its connection to the database: that must not cross a fork."""
    place = folder() / "store"
    if not (place / diskcache.core.DBNAME).exists():
        _store_at.cache_clear()
    return _store_at(place)


@functools.cache
def _store_at(place: Path) -> diskcache.Cache:
    """Making one writes all its settings to disk, which takes far longer than a look-up."""
    return diskcache.Cache(place, size_limit=SIZE_LIMIT)
