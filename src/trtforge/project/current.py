"""The results of a project's last `dvc repro`, for the commands that build on them."""

from trtforge.errors import TrtforgeError, nearest
from trtforge.project.layout import PARAMS, REPORTS
from trtforge.report.results import Results, Row


def current_results() -> Results:
    if not (REPORTS / Results.FILE).exists():
        where = "" if PARAMS.exists() else " in a project's folder, and then this command there"
        raise TrtforgeError("there is no current report here.", f"Run `dvc repro`{where}.")
    return Results.load(REPORTS)


def rows_of(results: Results, model: str) -> list[Row]:
    if model not in results.models:
        raise TrtforgeError(f'the report has no model "{model}".', nearest(model, results.models))
    return [row for row in results.results if row.model == model]
