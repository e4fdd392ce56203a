"""Git revisions, DVC's queue, and a remote shared by two clones."""

import json
import shutil
import time
import urllib.request

import pytest
from graphs import normal
from moto.server import ThreadedMotoServer
from projects import BUILT, Project, command

ENVIRONMENT = {
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.com" for who in ("AUTHOR", "COMMITTER")},
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def succeed(project, *words):
    done = project.command(*words, **ENVIRONMENT)
    assert done.returncode == 0, done.stdout
    return done.stdout


def commit(project):
    succeed(project, "git", "add", "--all")
    succeed(project, "git", "commit", "--message", "results")


@pytest.fixture
def project(built, tmp_path):
    project = Project(shutil.copytree(built.folder, tmp_path / "first"), **BUILT)
    commit(project)
    return project


@pytest.fixture
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{url}/engines", method="PUT")).close()
    yield url
    server.stop()


def test_a_second_clone_rebuilds_nothing_and_other_hardware_only_measures(project, s3, tmp_path):
    succeed(project, "dvc", "remote", "add", "--default", "shared", "s3://engines")
    succeed(project, "dvc", "remote", "modify", "shared", "endpointurl", s3)
    succeed(project, "dvc", "push", "--run-cache")
    commit(project)
    assert command("git", "clone", project.folder, tmp_path / "second").returncode == 0
    second = Project(tmp_path / "second", **BUILT)
    succeed(second, "dvc", "pull", "--run-cache")
    cold = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert second.repro(**cold) == {"probe"}
    assert second.rows() == project.rows()

    # With no lock file, the run cache alone knows what was built.
    (second.folder / "dvc.lock").unlink()
    shutil.rmtree(second.folder / "models")
    assert second.repro(**cold) <= {"probe", "report", "gate", "package"}


def test_compare_with_a_revision(project):
    def compare(revision):
        done = project.command("trtforge", "compare", revision)
        return done.returncode, done.stdout

    assert "No regression" in succeed(project, "trtforge", "compare", "HEAD")
    assert 'cannot read reports/results.json of "nowhere"' in compare("nowhere")[1]
    project.model(accuracy={"relative_error": 1e-12}).give(x=normal(20, 16, seed=1))
    assert "Run `dvc repro` first" in compare("HEAD")[1]
    project.configure(gate={"max_engine_mib": 1e-4}, report={"beside": ["HEAD"]})
    assert "the gate is closed" in project.command("dvc", "repro").stdout
    assert "(HEAD)" in (project.folder / "reports/report.md").read_text()
    code, printed = compare("HEAD")
    assert (code, "Regression: net batch 4: there was an engine to ship" in printed) == (1, True)


def test_a_queued_experiment_runs_and_can_be_compared_with(project):
    recipe = "+models.net.recipes.4.precision=tf32"
    changes = ("-S", "precisions=[fp32,auto]", "-S", recipe)
    succeed(project, "dvc", "exp", "run", "--queue", "--name", "pinned", *changes)
    succeed(project, "dvc", "queue", "start")
    while "Success" not in (status := succeed(project, "dvc", "queue", "status")):
        assert "Failed" not in status, succeed(project, "dvc", "queue", "logs", "pinned")
        for _ in range(60):  # Asking DVC takes a second's work, so it is done seldom.
            if not any(project.folder.glob(".git/refs/exps/*/*/pinned")):
                time.sleep(0.25)
    printed = succeed(project, "trtforge", "compare", "pinned")
    assert "net auto batch 4: it is no longer in params.yaml" in printed
    succeed(project, "dvc", "exp", "apply", "pinned")
    row = json.loads((project.folder / "reports/results.json").read_text())["results"][1]
    assert (row["status"], row["recipe"]["precision"]) == ("passed", "tf32")
