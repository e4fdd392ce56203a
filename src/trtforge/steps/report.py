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
    exports.write_csv(results, out / "results.csv")
    exports.write_metrics(results, out / "metrics.json")
    page.write_markdown(results, out / "report.md", beside)
    page.write_html(results, out / "report.html", beside)
    junit.write(results, settings.budgets, out / "junit.xml")
    for row in results.results:  # Pictures are for the page.
        for sample in row.accuracy.changed if row.accuracy else ():
            sample.thumbnail = None
        for answer in row.accuracy.changed_answers if row.accuracy else ():
            answer.pictures = []
    results.save(out)
    terminal.show(results)
