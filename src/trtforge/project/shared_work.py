"""The fingerprint under which a stage keeps work in the user's cache, for other cells to reuse.

That work outlives its project's folders, so the fingerprint must change when a file that the key
does not cover does, and when the work may have been done on a file that was being replaced.
"""

from dataclasses import asdict
from typing import Any

from trtforge.core import cache
from trtforge.core.stored import digest
from trtforge.project.checksums import Checksums
from trtforge.project.reads import Reads

KIND = "shared work"


def fingerprint(key: dict[str, Any]) -> str:
    """Return a checksum of the key and of the generation of the work that is kept under it."""
    return digest([key, _reads_behind_work(key).generation])


def share_reads(key: dict[str, Any], reads: Reads) -> None:
    """Add these to the reads behind the kept work, and those to these: either may rest on both."""
    with cache.turn(KIND, key):
        shared = _reads_behind_work(key)
        reads.add(shared)
        shared.add(reads)
        cache.write(KIND, key, shared.to_bytes())


def discard_work(key: dict[str, Any]) -> None:
    """See that nothing which has been kept under this key is used again."""
    with cache.turn(KIND, key):
        fresh = Reads(generation=digest(_reads_behind_work(key).generation))
        cache.write(KIND, key, fresh.to_bytes())


def _reads_behind_work(key: dict[str, Any]) -> Reads:
    """Empty, and of a new generation, once the stored ones no longer hold."""
    if not (key.get("files") or key.get("functions")):
        return Reads()
    stored = Reads.parse(cache.read(KIND, key) or b"") or Reads()
    now = stored.now(Checksums("inputs"))
    return stored if stored.is_complete and now == stored else Reads(generation=digest(asdict(now)))
