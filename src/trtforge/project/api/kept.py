"""Keeping what one call of `optimize` made, which the next call in its folder replaces."""

import shutil
from contextlib import suppress
from pathlib import Path

from trtforge.core.errors import explained
from trtforge.core.stored import sha256
from trtforge.project.layout import KEPT, PACKAGE, PARAMS, REPORT_FILES, REPORTS
from trtforge.report.results import Results


def keep_result(project: Path) -> Path:
    """Return a new folder with the report, engines and package, laid out as in the project.

    It is named for the report, so calls that give the same one share it. Its engines and bundles
    are hard links where the disk has them: a run replaces files, and never writes into one.
    """
    report = project / REPORTS / Results.FILE
    kept = project / KEPT / sha256(report)[:12]
    engines = {Path(row.engine).parent for row in Results.load(report).results if row.engine}
    with explained(f"cannot keep the result in {kept}.", "Name another `out`."):
        for folder in (*engines, PACKAGE):
            for file in (file for file in (project / folder).rglob("*") if file.is_file()):
                _put(file, kept / file.relative_to(project), as_link=True)
        for path in (PARAMS, *(REPORTS / name for name in REPORT_FILES)):
            _put(project / path, kept / path, as_link=False)
    return kept


def _put(file: Path, place: Path, as_link: bool) -> None:
    """The file appears whole, since an earlier call's result may be reading this place."""
    if place.exists() and place.samefile(file):
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    partial = place.with_name(f".{place.name}.partial")
    partial.unlink(missing_ok=True)
    if as_link:
        with suppress(OSError):  # This kind of disk has no links.
            partial.hardlink_to(file)
    if not partial.exists():
        shutil.copyfile(file, partial)
    partial.replace(place)
