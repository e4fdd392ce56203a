"""What surrounds a stage's work, so that its output is stored only with the truth about it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from trtforge.core.tracing.accesses import Access
from trtforge.core.tracing.watch import collecting
from trtforge.project import shared_work
from trtforge.project.found_inputs import FoundInputs, written_paths
from trtforge.project.layout import scratch
from trtforge.project.reads import RECORD
from trtforge.project.unchanged import ChangedError, KeyFiles, check_libraries


@contextmanager
def guarded(key: dict[str, Any], key_file: Path, out: Path, keeps_work: bool) -> Iterator[None]:
    """Raise ChangedError if an input changes, and record in `out` what the user's functions read.

    `keeps_work` says whether the stage keeps work in the user's cache, under its fingerprint.
    """
    files, accesses = KeyFiles(key), list[Access]()
    watched = collecting(scratch() / "accesses") if key.get("functions") else nullcontext(accesses)
    try:
        try:
            with watched as accesses:
                yield
        finally:
            # After a failure too: a changed input is then the likely cause, and work may be kept.
            files.check(written_paths(accesses))
            check_libraries(key, key_file)
            if key.get("functions"):
                reads = FoundInputs(key, accesses).record()
                if keeps_work:
                    shared_work.share_reads(key, reads)
                (out / RECORD).write_bytes(reads.to_bytes())
    except ChangedError:
        if keeps_work:
            shared_work.discard_work(key)
        raise
