"""Dropping damaged artifacts from DVC's cache, which would otherwise restore them for ever."""

import functools
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from trtforge.core.logs import log
from trtforge.project.checksums import Checksums
from trtforge.project.layout import LOCK

# As DVC writes an artifact's entry, with a long path on a line of its own. Parsing every entry of
# the run cache as YAML would take seconds in an old project.
ARTIFACT = re.compile(rb"path:\s+(models/[\w/-]+)\s+hash: md5\s+md5: ([0-9a-f]{32}\.dir)")


class DvcCache:
    """Where DVC keeps the artifacts of the project in this folder."""

    def __init__(self) -> None:
        from dvc.config import Config

        self.folder = Path(Config(".dvc")["cache"].get("dir") or ".dvc/cache")

    def file(self, md5: str) -> Path:
        """The place of a file, or of a folder's listing."""
        return self.folder / "files/md5" / md5[:2] / md5[2:]

    def contents(self, listing: str) -> list[str]:
        """The checksums of the files in a folder."""
        return [entry["md5"] for entry in json.loads(self.file(listing).read_bytes())]

    def artifacts(self) -> list[tuple[str, str]]:
        """The path and listing of each folder that dvc.lock names, and then the run cache."""
        records = [
            file for file in (LOCK, *sorted(self.folder.glob("runs/*/*/*"))) if file.is_file()
        ]
        found = dict.fromkeys(
            each for file in records for each in ARTIFACT.findall(file.read_bytes())
        )
        return [(path.decode(), listing.decode()) for path, listing in found]


def drop_damaged_artifacts() -> None:
    """Only stages' folders under models/ are touched, which the run then makes again."""
    if not Path(".dvc").is_dir():
        return
    cache, checksums = DvcCache(), Checksums("cache", "md5")
    _drop_unfinished_entries(cache.folder / "runs")

    @functools.cache
    def damaged(md5: str) -> bool:
        return checksums.file(cache.file(md5)) not in ("", md5.removesuffix(".dir"))

    spoilt: dict[str, set[str]] = {}
    for path, listing in cache.artifacts():
        is_whole = cache.file(listing).is_file() and not damaged(listing)
        names = cache.contents(listing) if is_whole else [listing]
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
