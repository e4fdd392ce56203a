"""Results that are not today's: in a file, a git revision or a DVC experiment."""

from pathlib import Path

from trtforge.core.errors import explained
from trtforge.core.inputs import existing_file
from trtforge.project.dvc_adapter.repository import read_at
from trtforge.project.layout import REPORTS
from trtforge.report.results import Results


def stored_results(name: str) -> Results:
    """Read results from a file whose name ends in .json, or else from a revision of that name."""
    if name.lower().endswith(".json"):
        file = existing_file(name, "the results")
        with explained(f"cannot read {file}.", f"Name a copy of a {Results.FILE}."):
            return Results.parse(file.read_bytes(), name)
    path = Path(REPORTS, Results.FILE).as_posix()
    way_out = f"Name a git revision in which {path} is committed, or a DVC experiment."
    with explained(f'cannot read {path} of "{name}".', way_out):
        return Results.parse(read_at(name, path), f"{path} of {name}")
