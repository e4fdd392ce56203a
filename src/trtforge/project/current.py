"""The results of a project's last `dvc repro`, for the commands that build on them."""

import json

from trtforge.core.errors import TrtforgeError, nearest
from trtforge.core.records.hardware import Machine
from trtforge.project.cell import Cell
from trtforge.project.checksums import Checksums
from trtforge.project.declared import PIPELINE
from trtforge.project.dvc_adapter.lockfile import read_entries
from trtforge.project.keys import all_keys
from trtforge.project.layout import PARAMS, REPORTS
from trtforge.project.params.load import load_params
from trtforge.report.results import Results, Row


def current_results() -> Results:
    """Return this folder's results, after checking that they describe the project as it is now."""
    if not (REPORTS / Results.FILE).exists():
        where = "" if PARAMS.exists() else " in a project's folder, and then this command there"
        raise TrtforgeError("there is no current report here.", f"Run `dvc repro`{where}.")
    results = Results.load(REPORTS)
    check_inputs(results.machine, results.inputs_digest, "the report is older")
    return results


def check_inputs(machine: Machine, inputs_digest: str, subject: str) -> None:
    """Refuse to go on from keys that are no longer what the probe would write."""
    keys = all_keys(PIPELINE, load_params(PARAMS), machine, starts_run=False)
    if keys[str(Cell().key("report"))]["settings"]["inputs_digest"] != inputs_digest:
        raise TrtforgeError(
            f"{subject} than the parameters, a model, its data, its code or a library.",
            "Run `dvc repro` first.",
        )


def rows_of(results: Results, model: str) -> list[Row]:
    """Return one model's rows. It is an error if the report has no such model."""
    if model not in results.models:
        raise TrtforgeError(f'the report has no model "{model}".', nearest(model, results.models))
    return [row for row in results.results if row.model == model]


def check_export_is_current(model: str) -> None:
    """Refuse a model's exported graph if its source has changed since."""
    params, cell = load_params(PARAMS), Cell(model)
    if model not in params.models:
        raise TrtforgeError(f'params.yaml has no model "{model}".', nearest(model, params.models))
    file, locked = cell.key("export"), (read_entries() or {}).get(f"export@{model}")
    machine = Cell().settings("report").machine
    now = all_keys({"export": PIPELINE["export"]}, params, machine, starts_run=False)
    ran_on_it = not locked or locked.deps.get(str(file)) == Checksums("key", "md5").file(file)
    if now[str(file)] != json.loads(file.read_bytes()) or not ran_on_it:
        raise TrtforgeError(
            f'the export of "{model}" is older than its source.', "Run `dvc repro` first."
        )
