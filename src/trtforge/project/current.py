"""The results of a project's last `dvc repro`, for the commands that build on them."""

from trtforge.config.load import load_params
from trtforge.errors import TrtforgeError, nearest
from trtforge.project.cell import Cell
from trtforge.project.generated import project_pipeline
from trtforge.project.keys import all_keys
from trtforge.project.layout import PARAMS, REPORTS
from trtforge.report.results import Results, Row


def current_results() -> Results:
    """The report in this folder."""
    if not (REPORTS / Results.FILE).exists():
        where = "" if PARAMS.exists() else " in a project's folder, and then this command there"
        raise TrtforgeError("there is no current report here.", f"Run `dvc repro`{where}.")
    return Results.load(REPORTS)


def check_up_to_date(results: Results) -> None:
    """Refuse a report whose parameters, model, data or code have changed since."""
    key = all_keys(project_pipeline(), load_params(PARAMS), results.machine)[
        str(Cell().key("report"))
    ]
    if key["settings"]["inputs_digest"] != results.inputs_digest:
        raise TrtforgeError(
            "the report is older than the parameters, a model, its data or a library.",
            "Run `dvc repro` first.",
        )


def rows_of(results: Results, model: str) -> list[Row]:
    """One model's rows."""
    if model not in results.models:
        raise TrtforgeError(f'the report has no model "{model}".', nearest(model, results.models))
    return [row for row in results.results if row.model == model]
