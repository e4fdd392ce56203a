"""Taking away a report and a package that no longer describe the project."""

import hashlib
import json
import re
import shutil
from pathlib import Path

from trtforge.core.stored import write_atomically
from trtforge.project.damaged import DvcCache
from trtforge.project.layout import LOCK, PACKAGE, REPORT_FILES, REPORTS, STALE

NOTICE = b"Nothing is current: the project has changed, and no run has got this far since.\n"


def withdraw_report() -> None:
    """If a run stops early, the report of other inputs must not be there to be believed."""
    shutil.rmtree(PACKAGE, ignore_errors=True)
    for name in reversed(REPORT_FILES):
        if (REPORTS / name).exists():
            STALE.mkdir(exist_ok=True)
            (REPORTS / name).replace(STALE / name)
    if LOCK.exists() and Path(".dvc").is_dir():
        _withdraw_from_dvc()


def _withdraw_from_dvc() -> None:
    """`dvc checkout` and `dvc pull` restore what dvc.lock names, so it names a notice instead.

    With no entry at all they would fail. The changed command makes DVC run the stage again.
    """
    cache = DvcCache()

    def stored(content: bytes, suffix: str = "") -> str:
        md5 = hashlib.md5(content).hexdigest() + suffix
        if not cache.file(md5).exists():
            write_atomically(cache.file(md5), content)
        return md5

    page = stored(NOTICE)
    folder = stored(json.dumps([{"md5": page, "relpath": "contents.txt"}]).encode(), ".dir")
    before = text = LOCK.read_text("utf-8")
    for stage, path, md5 in (
        ("report", REPORTS / REPORT_FILES[0], page),
        ("package", PACKAGE, folder),
    ):
        start = rf"(?m)^(  {stage}:\n    cmd:\s+)(?:withdrawn )?"
        entry = rf"{start}((?:.*\n   )+? - path: {path}\n.*\n +md5: )\S+"
        text = re.sub(entry, rf"\g<1>withdrawn \g<2>{md5}", text)
    if text != before:
        write_atomically(LOCK, text.encode())
