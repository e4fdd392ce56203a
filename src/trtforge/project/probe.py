"""The first stage: check the parameters, look at the machine, and write every cache key."""

import json
import shutil
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

import psutil

from trtforge.compiler.build.machine import find_machine
from trtforge.core.logs import log
from trtforge.core.records.hardware import Machine
from trtforge.project.cell import Cell
from trtforge.project.declared import PIPELINE
from trtforge.project.dvc_adapter.damaged import drop_damaged_artifacts
from trtforge.project.generated import check_up_to_date
from trtforge.project.keys import all_keys, cells
from trtforge.project.layout import KEYS, PARAMS, REPORTS, SCRATCH
from trtforge.project.params.load import load_params
from trtforge.project.params.schema import Params
from trtforge.project.stage import PRECISION
from trtforge.project.withdrawal import withdraw_report

MACHINE_FINDER: ContextVar[Callable[[str], Machine]] = ContextVar("finder", default=find_machine)


def run(cell: Cell) -> None:
    """Write the keys for this machine or, under `trtforge run`, for its workers."""
    check_up_to_date()
    current = None
    try:
        _clear_abandoned_scratch()
        drop_damaged_artifacts()
        params = load_params(PARAMS)
        machine = MACHINE_FINDER.get()(params.build.runtime)
        _clear_other_spellings(params)
        keys = all_keys(PIPELINE, params, machine)
        with cell.writing(KEYS) as out:
            for path, key in keys.items():
                (out / Path(path).name).write_text(json.dumps(key, indent=1) + "\n")
        current = keys[str(cell.key("report"))]["settings"]["inputs_digest"]
    finally:
        results = REPORTS / "results.json"
        if not (current and results.exists() and current.encode() in results.read_bytes()):
            withdraw_report()
    if machine.gpu_refused:
        log.warning(machine.no_gpu_reason)
    where = machine.gpu.name if machine.gpu else "no GPU: validating by emulation"
    log.info(f"{machine.runtime} on {where}.")


def _clear_abandoned_scratch() -> None:
    for folder in SCRATCH.glob("*"):
        if not (folder.name.isdecimal() and psutil.pid_exists(int(folder.name))):
            shutil.rmtree(folder, ignore_errors=True)


def _clear_other_spellings(params: Params) -> None:
    """DVC names a folder as the precision is typed, so FP16 would leave one beside fp16."""
    for stage in (stage for stage in PIPELINE.values() if PRECISION in stage.over):
        for cell in cells(params, stage.over[: stage.over.index(PRECISION) + 1]):
            own = stage.folder / cell.model / cell.precision
            for other in own.parent.glob("*"):
                if other.name != own.name and other.name.lower() == own.name.lower():
                    shutil.rmtree(other, ignore_errors=True)
