"""Dropping damaged artifacts from DVC's cache, which would otherwise restore them for ever."""

import functools
import shutil
from contextlib import suppress
from pathlib import Path

from trtforge.core.logs import log
from trtforge.project.checksums import Checksums
from trtforge.project.dvc_adapter.cache import DvcCache
from trtforge.project.dvc_adapter.repository import FOLDER


def drop_damaged_artifacts() -> None:
    """Remove what is damaged of the stages' folders under models/, for the run to make again."""
    if not FOLDER.is_dir():
        return
    cache, checksums = DvcCache(), Checksums("cache", "md5")
    _drop_unfinished_entries(cache.folder / "runs")

    @functools.cache
    def damaged(md5: str) -> bool:
        return checksums.file(cache.file(md5)) not in ("", md5.removesuffix(".dir"))

    spoilt: dict[str, set[str]] = {}
    for path, listing in cache.artifacts:
        is_whole = cache.file(listing).is_file() and not damaged(listing)
        names = cache.contents(listing).values() if is_whole else [listing]
        spoilt.setdefault(path, set()).update(filter(damaged, names))
    for path, bad in sorted(spoilt.items()):
        if bad:
            log.warning(f"the cached {path} is damaged, and will be made again.")
            shutil.rmtree(path, ignore_errors=True)  # It may be a link to the same bytes.
        for name in bad:
            cache.file(name).unlink(missing_ok=True)
    checksums.save()


def _drop_unfinished_entries(run_cache: Path) -> None:
    """DVC takes a file that a kill left half written for an entry, and fails on an empty folder."""
    for file in run_cache.glob("*/*/*.tmp"):
        file.unlink(missing_ok=True)
    for folder in run_cache.glob("*/*"):
        with suppress(OSError):  # Only an empty one can be removed.
            folder.rmdir()
