"""Each fault ends in a message and no false artifact, and the next `dvc repro` recovers."""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from projects import BUILT, Project

from trtforge.project.owner import OWNER
from trtforge.runtime.manifest import Manifest

KILLS = int(os.environ.get("TRTFORGE_TEST_KILLS", "2"))
ENGINE = "models/engines/net/fp32/4/model.engine"
# DVC writes these in place, and reads them before any stage runs.
DVC_LOCKS = ["dvc.lock", ".dvc/tmp/rwlock"]
# The builder's process stops dead, as native code that hangs would.
HANG = """import os, signal
from trtforge.compiler.build import engine as build
real = build._build
def hanging(file, shapes, settings, tf32, alone):
    if tf32:
        os.kill(os.getpid(), signal.SIGSTOP)
    return real(file, shapes, settings, tf32, alone)
build._build = hanging
"""
KILLED_ONCE = """import os, time
plain = main
def main(cell):
    while cell.precision != "tf32" and not os.path.exists("killed"):
        time.sleep(0.05)
    if cell.precision == "tf32" and not os.path.exists("killed"):
        time.sleep(1)
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
    plain(cell)
"""


@pytest.fixture
def project(built, tmp_path):
    subprocess.run(["cp", "-a", built.folder, tmp_path / "copy"], check=True)  # Keeps links.
    return Project(tmp_path / "copy", **BUILT)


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
    return project.start(*(words or ["dvc", "repro"]))


def wait_for_stage(run, number):
    """Read a run's output until it has started so many stages."""
    started = 0
    for line in run.stdout:
        started += line.startswith("Running stage")
        if started >= number:
            return
    pytest.fail("the run ended before the kill")


def processes_in(folder):
    found = psutil.process_iter(["cwd", "cmdline"])
    return [p.info["cmdline"] for p in found if (p.info["cwd"] or "").startswith(str(folder))]


@pytest.mark.parametrize("seed", range(KILLS // 2))
def test_a_kill_of_dvc_at_any_moment(built, tmp_path, seed):
    """Odd seeds kill DVC alone, which leaves its child behind. Even ones kill them all."""
    fresh = shutil.copytree(built.folder.with_name("fresh"), tmp_path / "fresh")
    project, chance = Project(fresh, **BUILT), random.Random(seed)
    with start(project) as run:
        wait_for_stage(run, chance.randint(1, 12))
        time.sleep(chance.uniform(0, 0.5))
        (os.kill if seed % 2 else os.killpg)(run.pid, signal.SIGKILL)
    assert run.returncode == -signal.SIGKILL
    done = project.command("dvc", "repro")
    if done.returncode:
        refused = [name for name in DVC_LOCKS if f"{name}'" in done.stdout]
        assert len(refused) == 1, done.stdout
        (project.folder / refused[0]).unlink()
        project.repro()
    assert outcome(project) == outcome(built)


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_of_trtforge_run_at_any_moment(built, tmp_path, seed):
    """The coordinator alone, or every process at once. Either command then recovers unaided."""
    fresh = shutil.copytree(built.folder.with_name("fresh"), tmp_path / "fresh")
    project, chance = Project(fresh, **BUILT), random.Random(seed)
    with start(project, "trtforge", "run") as run:
        wait_for_stage(run, 1 + seed * 5 % 12)
        time.sleep(chance.uniform(0, 0.25))
        family = psutil.Process(run.pid).children(recursive=True) if seed % 2 else []
        for process in (psutil.Process(run.pid), *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert run.returncode == -signal.SIGKILL
    assert not (project.folder / "models/package").exists(), "the kill came too late"
    (project.repro if seed % 3 == 2 else project.fast)()
    assert outcome(project) == outcome(built)
    assert processes_in(project.folder) == []


def test_ctrl_c_leaves_no_process_and_loses_no_finished_stage(built, tmp_path):
    fresh = shutil.copytree(built.folder.with_name("fresh"), tmp_path / "fresh")
    project = Project(fresh, **BUILT)
    script = project.folder / "stages/build.py"
    stall = "import os, subprocess\nif not os.path.exists('go'):\n    print('stalled')\n"
    script.write_text(f"{script.read_text()}\n{stall}    subprocess.run(['sleep', '600'])\n")
    with start(project, "trtforge", "run") as run:
        printed = "".join(itertools.takewhile(lambda line: "stalled" not in line, run.stdout))
        os.killpg(run.pid, signal.SIGINT)
        printed += run.communicate()[0]
    assert (run.returncode, processes_in(project.folder)) == (130, []), printed
    assert "Traceback" not in printed
    done = set(re.findall(r"\] (\S+) took", printed))
    assert done >= {"export@net", "lower@net-fp32"}
    (project.folder / "go").touch()
    assert project.repro().isdisjoint(done)
    assert outcome(project) == outcome(built)


def test_dvcs_later_stages_start_warm_and_end_with_it(built, tmp_path):
    """An idle stage's script asks for no import, so what it finds was there before it."""
    fresh = shutil.copytree(built.folder.with_name("fresh"), tmp_path / "fresh")
    project, script = Project(fresh, **BUILT), fresh / "stages/score.py"
    script.write_text(
        "import os, subprocess, sys\n"
        "print('stalled', 'onnx' in sys.modules, os.environ['DVC_STAGE'], flush=True)\n"
        "subprocess.run(['sleep', '600'])\n"
    )
    with start(project) as run:
        said = next(line for line in run.stdout if line.startswith("stalled"))
        os.killpg(run.pid, signal.SIGTERM)  # A job in the background ignores SIGINT.
        run.communicate(timeout=60)
    assert (said.split(), processes_in(fresh)) == (["stalled", "True", "score@net"], [])


def test_trtforge_run_replaces_a_lock_file_that_was_cut_short(project, built):
    lock = project.folder / "dvc.lock"
    lock.write_text(lock.read_text().partition("hash:")[0] + "ha")
    assert project.fast() == {"report"}
    assert project.repro() == {"probe"}
    assert outcome(project) == outcome(built)


@pytest.mark.parametrize("command", ["repro", "fast"])
@pytest.mark.parametrize("half_written", [False, True])
def test_a_kill_while_the_run_cache_takes_an_entry(project, built, command, half_written):
    """DVC makes the entry's folder, writes a temporary file there, and renames that."""
    (entry,) = (
        file
        for file in project.folder.glob(".dvc/cache/runs/*/*/*")
        if b"stages/build.py" in file.read_bytes()
    )
    if half_written:
        entry.with_name(".entry.tmp").write_bytes(entry.read_bytes()[:20])
    entry.unlink()
    (project.folder / "dvc.lock").unlink()
    assert "build@net-fp32-4" in getattr(project, command)()
    assert outcome(project) == outcome(built)


def test_a_builder_that_hangs_costs_its_own_cell(project):
    script = project.folder / "stages/build.py"
    script.write_text(f"{script.read_text()}\n{HANG}")
    project.configure(precisions=["fp32", "tf32"], build={"timeout_s": 6}).fast()
    good, hung = project.rows().values()
    assert (good["status"], hung["status"]) == ("passed", "unsupported")
    assert "did not finish in 6 s" in hung["reason"]
    assert "build.timeout_s" in hung["reason"]


def test_a_stage_that_runs_out_of_memory_in_company_is_run_alone(project):
    script = project.folder / "stages/lower.py"
    script.write_text(f"{script.read_text()}\n{KILLED_ONCE}")
    project.configure(precisions=["fp32", "tf32", "fp16"])
    done = project.command("trtforge", "run", "--jobs", "3")
    assert done.returncode == 0, done.stdout
    assert "lower@net-tf32 ran out of room beside other stages, and will run alone" in done.stdout


@pytest.mark.parametrize("shell", ["", "/bin/bash"])
def test_a_stage_ends_with_dvc_whichever_shell_started_it(project, shell):
    script = project.folder / "stages/lower.py"
    script.write_text(
        f"{script.read_text()}\nprint('held', flush=True)\n__import__('time').sleep(600)\n"
    )
    with project.start(
        "env", *([f"SHELL={shell}"] if shell else ["-u", "SHELL"]), "dvc", "repro"
    ) as run:
        assert any(line == "held\n" for line in run.stdout)
        assert (project.folder / OWNER).read_text().startswith(f"{run.pid} ")
        run.kill()
        run.communicate(timeout=60)  # Ends once no process holds the pipe.
    assert processes_in(project.folder) == []


@pytest.mark.parametrize("name", DVC_LOCKS)
def test_a_lock_file_that_was_cut_short_is_deleted_at_no_cost(project, built, name):
    project.repro("probe")  # `trtforge run` writes only the first.
    lock = project.folder / name
    lock.write_text(lock.read_text().partition("hash:")[0] + "ha")
    assert f"{name}'" in project.command("dvc", "repro").stdout
    lock.unlink()
    assert project.repro() <= {"probe", "report", "gate", "package"}
    assert outcome(project) == outcome(built)


def test_a_full_disk(project, built):
    """No file may pass 1 MiB, so the page cannot be written."""
    project.configure(report={"max_p99_ms": 1000})
    done = project.command("bash", "-c", "ulimit -f 1024; exec dvc repro")
    assert done.returncode != 0
    assert "disk space ran out" in done.stdout
    assert "Traceback" not in done.stdout
    assert not (project.folder / "reports/results.json").exists()
    assert not (project.folder / "models/package").exists()
    project.repro()
    assert outcome(project) == outcome(built)


@pytest.mark.parametrize("victim", ["engine", "cached engine", "listing"])
def test_a_damaged_file(project, built, victim):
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
    assert outcome(project) == outcome(built)


def test_two_runs_at_once(project, built):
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
    assert outcome(project) == outcome(built)


def test_a_run_between_two_stages_still_owns_the_project(project):
    claim = project.command("trtforge", "stage", "stages/probe.py", DVC_ROOT=".")
    assert claim.returncode == 0
    assert (project.folder / OWNER).read_text().startswith(f"{os.getpid()} ")
    assert "another run is at work" in project.command("dvc", "repro").stdout
    assert (project.folder / "reports/results.json").exists()
    assert (project.folder / "models/keys/report.json").exists()


def test_a_stage_that_outlives_dvc_at_its_start_claims_nothing(project, built):
    """The shell stands for DVC, and has ended by the time that the stage starts."""
    stage = "DVC_ROOT=. exec trtforge stage stages/probe.py"
    with start(project, "sh", "-c", f"(until [ -e go ]; do sleep 0.1; done; {stage}) &") as run:
        run.wait()
        (project.folder / "go").touch()
        assert "the run that started this stage has ended" in run.communicate()[0]
    project.repro()
    assert outcome(project) == outcome(built)


# A tiny engine is built too soon for a signal from outside to be sure of its mark.
DIES_ONCE = """
import os, pathlib
from trtforge.compiler.build import engine as build
plain = build._build
def dying(*args, **options):
    if not (mark := pathlib.Path("died")).exists():
        mark.touch()
        os.kill(os.getpid(), {fault})
    return plain(*args, **options)
build._build = dying
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGSEGV, "Built"), (signal.SIGKILL, "as happens when memory runs out")],
)
def test_a_builder_that_dies(project, fault, message):
    """A crash is tried again. A kill fails the stage, and is not stored as a result."""
    script = project.folder / "stages/build.py"
    script.write_text(script.read_text() + DIES_ONCE.format(fault=int(fault)))
    printed = project.command("dvc", "repro").stdout
    assert (project.folder / "died").exists()
    assert message in printed
    assert "Traceback" not in printed
    project.repro()
    assert outcome(project)["fp32", 4][0] == "passed"
