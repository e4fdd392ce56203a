"""A project, its results and a bundle, as the first release wrote them."""

import json
import shutil

import pytest
from projects import ROOT, new_dvc_project

from trtforge.report.package.bundle import Record
from trtforge.report.results import Results
from trtforge.runtime.checks import integrity
from trtforge.runtime.manifest import Manifest

FIRST = ROOT / "tests/data/schema1"


def holds(new, old):
    """Whether every stored value is still there."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.fixture
def project(tmp_path):
    project = new_dvc_project(tmp_path / "old")
    shutil.rmtree(project.folder / "stages")
    shutil.copytree(FIRST, project.folder, dirs_exist_ok=True, ignore=lambda *_: ["bundle"])
    return project


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Results, "reports/results.json"),
        (Record, "bundle/bundle.json"),
        (Manifest, "bundle/manifest.json"),
    ],
)
def test_what_it_stored_opens_whole(kind, name):
    stored = json.loads((FIRST / name).read_text())
    assert holds(kind.load(FIRST / name).model_dump(mode="json") | {"schema": 1}, stored)


def test_its_bundle_passes_the_checks_before_loading():
    integrity.check_bundle(FIRST / "bundle")
    assert Manifest.load(FIRST / "bundle").read_engine(FIRST / "bundle")


MY_STAGE = """  mine: # Runs last.
    cmd: echo "${note}" > mine.txt
    deps: [reports/results.json]
    outs: [mine.txt]

metrics:
"""


def test_it_is_told_to_upgrade_and_then_runs_with_all_that_its_owner_wrote(project):
    def statuses():
        return {cell: row["status"] for cell, row in project.rows().items()}

    expected, pipeline = statuses(), project.folder / "dvc.yaml"
    own = pipeline.read_text().replace("metrics:\n", MY_STAGE)
    pipeline.write_text(own.replace("vars:\n", "vars:\n  - note: it ran\n"))
    script = project.folder / "stages/lower.py"
    script.write_text(mine := f"{script.read_text()}# mine\n")
    for words in (["dvc", "repro"], ["trtforge", "run"]):
        done = project.command(*words)
        assert (done.returncode != 0, "Run `trtforge upgrade`" in done.stdout) == (True, True)
    assert statuses() == expected

    said = project.command("trtforge", "upgrade").stdout
    assert "You had edited it: copy your changes over from stages/lower.py.old." in said
    assert script.with_name("lower.py.old").read_text() == mine
    assert (project.folder / "params.yaml").read_bytes() == (FIRST / "params.yaml").read_bytes()
    assert "  mine: # Runs last." in pipeline.read_text()
    assert "search@net-auto-4" in project.fast()
    assert (statuses(), (project.folder / "mine.txt").read_text()) == (expected, "it ran\n")
    assert (project.folder / "models/package/bundles/net_batch_4/model.engine").exists()
    compared = project.command("trtforge", "compare", FIRST / "reports/results.json")
    assert "No regression. Cells in common" in compared.stdout
    assert "up to date" in project.command("trtforge", "upgrade").stdout
