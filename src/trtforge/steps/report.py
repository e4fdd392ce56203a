"""Every cell's results to the files that people and programs read."""

from collections.abc import Callable
from pathlib import Path

from trtforge.config.settings import ReportSettings
from trtforge.report import page, tables, terminal
from trtforge.report.collect import CellFolders, collect


def run(
    settings: ReportSettings, folders: Callable[[str, str, int], CellFolders], *, out: Path
) -> None:
    results = collect(settings, folders)
    tables.write_csv(results, out / "results.csv")
    tables.write_metrics(results, out / "metrics.json")
    page.write_markdown(results, out / "report.md")
    page.write_html(results, out / "report.html")
    for row in results.results:  # Pictures are for the page.
        for sample in row.accuracy.changed if row.accuracy else ():
            sample.thumbnail = None
    results.save(out)
    terminal.show(results)
