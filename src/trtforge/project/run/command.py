"""`trtforge run`, from its options to its last line."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from trtforge.core.errors import TrtforgeError, listed, nearest
from trtforge.core.logs import log
from trtforge.project import probe
from trtforge.project.cell import Cell
from trtforge.project.declared import PIPELINE, Pipeline
from trtforge.project.dvc_adapter.ledger import DvcLedger
from trtforge.project.generated import check_up_to_date, departures
from trtforge.project.layout import DVC_YAML, PARAMS, SCRIPTS, scratch
from trtforge.project.owner import claim_project
from trtforge.project.params.load import load_params
from trtforge.project.run.cluster import Cluster
from trtforge.project.run.coordinator import Coordinator
from trtforge.project.run.jobs import plan
from trtforge.project.run.ledger import Ledger
from trtforge.project.script import run_script


def run_project(cluster: Cluster, force: bool, redo: Sequence[str], last: str = "package") -> None:
    """Do what `dvc repro` does in this folder, up to the stage `last`.

    `redo` names stages to run even if they are unchanged.
    """
    if not (SCRIPTS / "probe.py").exists():
        raise TrtforgeError(
            "this folder is no trtforge project.",
            "Run this beside its params.yaml, or make one with `trtforge init`.",
        )
    claim_project(os.getpid())
    check_up_to_date()
    pipeline = dict(list(PIPELINE.items())[: list(PIPELINE).index(last) + 1])
    started = time.monotonic()
    changed, added = departures(PIPELINE) if DVC_YAML.exists() else ([], [])
    if changed:
        why = f"{DVC_YAML} has your own changes to {listed(changed)}"
        if redo or type(cluster) is not Cluster:
            raise TrtforgeError(f"{why}, which only DVC can follow.", "Run `dvc repro`.")
        log.warning(f"{why}, so DVC runs it, one stage at a time.")
        _become_dvc(force)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        ran = _run(pipeline, cluster, force, redo)
    finally:
        shutil.rmtree(scratch(), ignore_errors=True)
    log.info(
        f"Ran {ran} stages in {time.monotonic() - started:.0f} s." if ran else "Nothing to do."
    )
    if added:
        log.info(f"DVC runs your own stages: {listed(added)}.")
        _become_dvc(force, *["--single-item"] * force, *added)


def _run(pipeline: Pipeline, cluster: Cluster, force: bool, redo: Sequence[str]) -> int:
    with ExitStack() as opened:
        opened.enter_context(closing(cluster))
        with suppress(TrtforgeError):  # The probe says what is wrong.
            for job in plan(pipeline, load_params(PARAMS)):
                if not job.outs[-1].exists():  # Its imports can be done while the probe works.
                    cluster.warm(job.heavy_imports)
        probe.MACHINE_FINDER.set(cluster.find_machine)
        run_script(SCRIPTS / "probe.py", Cell())
        jobs = plan(pipeline, load_params(PARAMS))
        names = {name for job in jobs for name in (job.name, job.stage.name)}
        for name in (name for name in redo if name not in names):
            raise TrtforgeError(
                f'there is no stage "{name}".', nearest(name, sorted(names, key=len))
            )
        cluster.admit(jobs)
        ledger = opened.enter_context(closing(DvcLedger() if DVC_YAML.exists() else Ledger()))
        ledger.record_probe()
        forced = {
            job for job in jobs if force or {job.name, job.stage.name, job.stage.step} & {*redo}
        }
        coordinator = Coordinator(jobs, ledger, cluster, forced)

        def interrupt(number: int, _: object) -> None:
            coordinator.interrupted = True
            signal.signal(number, signal.default_int_handler)  # A second one does not wait.

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, interrupt)
        coordinator.run()
        return len(coordinator.ran)


def _become_dvc(force: bool, *words: str) -> None:
    """The process keeps its number, and so its claim on the project."""
    os.environ["PATH"] += f":{Path(sys.executable).parent}"
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-m", "dvc", "repro", *["--force"] * force, *words])
