"""Every cell's results to the files that people and programs read."""

from collections.abc import Callable
from pathlib import Path

from trtforge.report import exports, junit, page, terminal
from trtforge.report.collect import CellFolders, collect
from trtforge.report.other_machines import Others
from trtforge.report.settings import ReportSettings


def run(
    settings: ReportSettings,
    folders: Callable[[str, str, int], CellFolders],
    *,
    beside: Others,
    out: Path,
) -> None:
    """Write the report's files, and show its tables."""
    results = collect(settings, folders)
    page.write_html(results, out / "report.html", beside)
    # Git ignores that page and tracks the other files, which may name a sample but hold none.
    tracked = results.without_samples()
    exports.write_csv(tracked, out / "results.csv")
    exports.write_metrics(tracked, out / "metrics.json")
    page.write_markdown(tracked, out / "report.md", beside)
    junit.write(tracked, settings.budgets, out / "junit.xml")
    tracked.save(out)
    terminal.show(results)
