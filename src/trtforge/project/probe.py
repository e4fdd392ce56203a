"""The first stage: check the parameters, look at the machine, and write every cache key."""

import json
import shutil
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

import psutil

from trtforge.config.load import load_params
from trtforge.engine.machine import find_machine
from trtforge.engine.settings import Machine
from trtforge.logs import log
from trtforge.project.cell import Cell
from trtforge.project.damaged import drop_damaged_artifacts
from trtforge.project.generated import project_pipeline
from trtforge.project.keys import all_keys
from trtforge.project.layout import KEYS, PACKAGE, PARAMS, REPORT_FILES, REPORTS, SCRATCH, STALE

MACHINE_FINDER: ContextVar[Callable[[str], Machine]] = ContextVar("finder", default=find_machine)


def run(cell: Cell) -> None:
    """Write the keys for this machine or, under `trtforge run`, for its workers."""
    current = None
    try:
        _clear_abandoned_scratch()
        drop_damaged_artifacts()
        params = load_params(PARAMS)
        machine = MACHINE_FINDER.get()(params.build.runtime)
        keys = all_keys(project_pipeline(), params, machine)
        with cell.writing(KEYS) as out:
            for path, key in keys.items():
                (out / Path(path).name).write_text(json.dumps(key, indent=1) + "\n")
        current = keys[str(cell.key("report"))]["settings"]["inputs_digest"]
    finally:
        _retire_report_unless(current)
    if machine.gpu_refused:
        log.warning(machine.no_gpu_reason)
    where = machine.gpu.name if machine.gpu else "no GPU: validating by emulation"
    log.info(f"{machine.runtime} on {where}.")


def _retire_report_unless(current: str | None) -> None:
    """If this run stops early, the report of other inputs must not be there to be believed."""
    results = REPORTS / "results.json"
    if current and results.exists() and current.encode() in results.read_bytes():
        return
    shutil.rmtree(PACKAGE, ignore_errors=True)
    for name in reversed(REPORT_FILES):
        if (REPORTS / name).exists():
            STALE.mkdir(exist_ok=True)
            (REPORTS / name).replace(STALE / name)


def _clear_abandoned_scratch() -> None:
    for folder in SCRATCH.glob("*"):
        if not (folder.name.isdecimal() and psutil.pid_exists(int(folder.name))):
            shutil.rmtree(folder, ignore_errors=True)
