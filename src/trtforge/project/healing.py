"""Dropping damaged artifacts from DVC's cache, which would otherwise restore them for ever."""

import json
import re
import shutil
import sys
from pathlib import Path

from trtforge.project.checksums import Checksums
from trtforge.project.layout import LOCK

# As DVC writes an artifact's entry. Parsing as YAML would take seconds in a large project.
ARTIFACT = re.compile(rb"path: (models/[\w/-]+)\s+hash: md5\s+md5: ([0-9a-f]{32}\.dir)")


def drop_damaged_artifacts() -> None:
    """Only stages' folders under models/ are touched, which the run then makes again."""
    if not Path(".dvc").is_dir():
        return
    from dvc.config import Config

    cache = Path(Config(".dvc")["cache"].get("dir") or ".dvc/cache")
    records = [file for file in (LOCK, *cache.glob("runs/*/*/*")) if file.is_file()]
    artifacts = {found for file in records for found in ARTIFACT.findall(file.read_bytes())}
    checksums = Checksums("md5")

    def stored(name: str) -> Path:
        return cache / "files/md5" / name[:2] / name[2:]

    def damaged(name: str) -> bool:
        return checksums.file(stored(name)) not in ("", name.removesuffix(".dir"))

    spoilt: dict[str, set[str]] = {}
    for path, listing in ((path.decode(), name.decode()) for path, name in artifacts):
        names = [listing]
        if stored(listing).is_file() and not damaged(listing):
            names = [entry["md5"] for entry in json.loads(stored(listing).read_bytes())]
        spoilt.setdefault(path, set()).update(filter(damaged, names))
    for path, bad in sorted(spoilt.items()):
        if bad:
            print(
                f"warning: the cached {path} is damaged, and will be made again.", file=sys.stderr
            )
            shutil.rmtree(path, ignore_errors=True)  # It may be a link to the same bytes.
        for name in bad:
            stored(name).unlink(missing_ok=True)
    checksums.save()
