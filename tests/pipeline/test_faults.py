"""Each fault ends in a message and no false artifact, and the next `dvc repro` recovers."""

import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from graphs import mlp, normal
from projects import Project, environment_with, new_dvc_project

from trtforge.engine.manifest import Manifest
from trtforge.project.owner import OWNER

KILLS = int(os.environ.get("TRTFORGE_TEST_KILLS", "3"))
ENGINE = "models/engines/net/fp32/4/model.engine"
# DVC writes these in place, and reads them before any stage runs.
DVC_LOCKS = ["dvc.lock", ".dvc/tmp/rwlock"]
SETTINGS = {"precisions": ["fp32"], "package": {"allow_emulated": True}}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = new_dvc_project(tmp_path_factory.mktemp("faults") / "project", **SETTINGS)
    project.give(mlp(), x=normal(20, 16))
    shutil.copytree(project.folder, project.folder.with_name("fresh"))
    started = time.monotonic()
    project.repro()
    project.seconds = time.monotonic() - started
    return project


@pytest.fixture
def project(finished, tmp_path):
    subprocess.run(["cp", "-a", finished.folder, tmp_path / "copy"], check=True)  # Keeps links.
    return Project(tmp_path / "copy", **SETTINGS)


def outcome(project):
    """The results but for times, once the engines are seen to be the ones that they name."""
    found = {}
    for cell, row in project.rows().items():
        bundle = f"models/package/bundles/net_batch_{row['batch']}"
        for folder in (project.folder / Path(row["engine"]).parent, project.folder / bundle):
            manifest = Manifest.load(folder)
            manifest.read_engine(folder)
            assert manifest.sha256["model.engine"] == row["engine_sha256"]
        found[cell] = [row[key] for key in ("status", "accuracy", "engine_sha256")]
    return found


def start(project, *words):
    return subprocess.Popen(
        words or ["dvc", "repro"],
        cwd=project.folder,
        env=environment_with(),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_any_moment(finished, tmp_path, seed):
    """Odd seeds kill DVC alone, which leaves its child behind. Even ones kill them all."""
    fresh = shutil.copytree(finished.folder.with_name("fresh"), tmp_path / "fresh")
    project = Project(fresh, **SETTINGS)
    with start(project) as run:
        time.sleep(random.Random(seed).uniform(0.02, 0.9) * finished.seconds)
        print("killed" if run.poll() is None else "ended before the kill")
        if run.returncode is None:
            (os.kill if seed % 2 else os.killpg)(run.pid, signal.SIGKILL)
    done = project.command("dvc", "repro")
    if done.returncode:
        refused = [name for name in DVC_LOCKS if f"{name}'" in done.stdout]
        assert len(refused) == 1, done.stdout
        print(f"cut short: {refused[0]}")
        (project.folder / refused[0]).unlink()
        project.repro()
    assert outcome(project) == outcome(finished)


@pytest.mark.parametrize("name", DVC_LOCKS)
def test_a_lock_file_that_was_cut_short_is_deleted_at_no_cost(project, finished, name):
    lock = project.folder / name
    lock.write_text(lock.read_text().partition("hash:")[0] + "ha")
    assert f"{name}'" in project.command("dvc", "repro").stdout
    lock.unlink()
    assert project.repro() <= {"probe", "report", "gate", "package"}
    assert outcome(project) == outcome(finished)


def test_a_full_disk(project, finished):
    """No file may pass 1 MiB, so the page cannot be written."""
    project.configure(report={"max_p99_ms": 1000})
    done = project.command("bash", "-c", "ulimit -f 1024; exec dvc repro")
    assert done.returncode != 0
    assert "disk space ran out" in done.stdout
    assert "Traceback" not in done.stdout
    assert not (project.folder / "reports/results.json").exists()
    assert not (project.folder / "models/package").exists()
    project.repro()
    assert outcome(project) == outcome(finished)


@pytest.mark.parametrize("victim", ["engine", "cached engine", "listing"])
def test_a_damaged_file(project, finished, victim):
    whole = (project.folder / ENGINE).read_bytes()
    stored = [f for f in (project.folder / ".dvc/cache/files").rglob("*") if f.is_file()]
    files = {
        "engine": [project.folder / ENGINE],
        "cached engine": [file for file in stored if file.read_bytes() == whole],
        "listing": [file for file in stored if b'"relpath": "model.engine"' in file.read_bytes()],
    }[victim]
    (file,) = files
    content = file.read_bytes()
    file.chmod(0o644)
    file.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    file.chmod(0o444)
    if victim != "engine":
        shutil.rmtree(project.folder / "models")
    project.repro()
    assert outcome(project) == outcome(finished)


def test_two_runs_at_once(project, finished):
    """The first is held inside a stage while the second tries."""
    script = project.folder / "stages/lower.py"
    wait = "import os, time\nopen('held', 'w').close()\nwhile os.path.exists('held'):\n"
    script.write_text(f"{script.read_text()}\n{wait}    time.sleep(0.1)\n")
    with start(project) as first:
        while not (project.folder / "held").exists() and first.poll() is None:
            time.sleep(0.1)
        second = project.command("dvc", "repro")
        (project.folder / "held").unlink()
        printed = first.communicate()[0]
    assert first.returncode == 0, printed
    assert second.returncode != 0
    assert str(first.pid) in second.stdout
    assert outcome(project) == outcome(finished)


def test_a_run_between_two_stages_still_owns_the_project(project):
    claim = project.command("trtforge", "stage", "stages/probe.py", DVC_ROOT=".")
    assert claim.returncode == 0
    assert (project.folder / OWNER).read_text().startswith(f"{os.getpid()} ")
    assert "another run is at work" in project.command("dvc", "repro").stdout
    assert (project.folder / "reports/results.json").exists()
    assert (project.folder / "models/keys/report.json").exists()


def test_a_stage_that_outlives_dvc_at_its_start_claims_nothing(project, finished):
    """The shell stands for DVC, and has ended by the time that the stage starts."""
    stage = "DVC_ROOT=. exec trtforge stage stages/probe.py"
    with start(project, "sh", "-c", f"(until [ -e go ]; do sleep 0.1; done; {stage}) &") as run:
        run.wait()
        (project.folder / "go").touch()
        assert "the run that started this stage has ended" in run.communicate()[0]
    project.repro()
    assert outcome(project) == outcome(finished)


def builders(run):
    """The processes that a stage has started for TensorRT."""
    found = []
    for child in psutil.Process(run.pid).children(recursive=True):
        try:
            if "spawn_main" in " ".join(child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found


@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGSEGV, "Built"), (signal.SIGKILL, "as happens when memory runs out")],
)
def test_a_builder_that_dies(project, fault, message):
    """A crash is tried again. A kill fails the stage, and is not stored as a result."""
    project.configure(build={"optimization_level": 1})
    with start(project) as run:
        for line in run.stdout:
            if "stages/build.py" in line:
                break
        while not (found := builders(run)):
            time.sleep(0.01)
        found[0].send_signal(fault)
        printed = run.communicate()[0]
    assert message in printed
    assert "Traceback" not in printed
    project.repro()
    assert outcome(project)["fp32", 4][0] == "passed"
