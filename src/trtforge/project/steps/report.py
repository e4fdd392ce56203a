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
    for row in results.results:
        for accuracy in filter(None, (row.accuracy, row.emulation)):
            accuracy.forget_samples()
    exports.write_csv(results, out / "results.csv")
    exports.write_metrics(results, out / "metrics.json")
    page.write_markdown(results, out / "report.md", beside)
    junit.write(results, settings.budgets, out / "junit.xml")
    results.save(out)
    terminal.show(results)
