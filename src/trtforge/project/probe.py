"""The first stage: check the parameters, look at the machine, and write every cache key."""

import json
import shutil
import sys
from pathlib import Path

from trtforge.config.load import load_params
from trtforge.engine.machine import find_machine
from trtforge.project.healing import drop_damaged_artifacts
from trtforge.project.keys import all_keys
from trtforge.project.layout import (
    KEYS,
    PACKAGE,
    PARAMS,
    REPORT_FILES,
    REPORTS,
    SCRATCH,
    STALE,
    Cell,
)


def run(cell: Cell) -> None:
    current = None
    try:
        _clear_abandoned_scratch()
        drop_damaged_artifacts()
        params = load_params(PARAMS)
        machine = find_machine(params.build.runtime)
        keys = all_keys(params, machine)
        with cell.writing(KEYS) as out:
            for path, key in keys.items():
                (out / path.name).write_text(json.dumps(key, indent=1) + "\n")
        current = keys[cell.key("report")]["settings"]["inputs_digest"]
    finally:
        _retire_report_unless(current)
    if machine.gpu_refused:
        print(f"warning: {machine.no_gpu_reason}", file=sys.stderr)
    print(
        f"{machine.runtime} on "
        f"{machine.gpu.name if machine.gpu else 'no GPU: validating by emulation'}."
    )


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
        if not Path("/proc", folder.name).exists():
            shutil.rmtree(folder, ignore_errors=True)
