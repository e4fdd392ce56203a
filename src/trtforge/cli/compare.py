"""`trtforge compare`."""

from trtforge.core.errors import TrtforgeError
from trtforge.project.current import current_results
from trtforge.project.revisions import stored_results
from trtforge.report import regressions


def compare(revision: str, latency_noise: float) -> int:
    """Print what changed since a revision, and return 1 if anything got worse."""
    now, before = current_results(), stored_results(revision)
    found = regressions.compare(before, now, latency_noise)
    if not found.cells and not before.groups().keys() & now.groups().keys():
        raise TrtforgeError(
            f"{revision} has no model and batch size in common with today's results.",
            "Name a revision that has.",
        )
    for line in found.changed_models:
        print(f"The model changed: {line}")
    for line in found.not_compared:
        print(f"Not compared: {line}")
    for line in found.regressions:
        print(f"Regression: {line}")
    verdict = f"Regressions: {len(found.regressions)}" if found.regressions else "No regression"
    print(f"{verdict}. Cells in common with {revision}: {found.cells}.")
    return 1 if found.regressions else 0
