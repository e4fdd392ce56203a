"""A project, its results and a bundle, as the first release wrote them."""

import json
import shutil

import pytest
from projects import ROOT, new_dvc_project

from trtforge.engine import integrity
from trtforge.engine.manifest import Manifest
from trtforge.package.bundle import Record
from trtforge.project.generated import generated_files
from trtforge.report.results import Results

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


def test_it_runs_with_no_edit_by_either_command_and_after_an_upgrade(project):
    def statuses():
        return {cell: row["status"] for cell, row in project.rows().items()}

    expected = statuses()
    assert "build@net-auto-4" in project.repro()
    assert (statuses(), project.rows()["auto", 4]["trials"] != []) == (expected, True)
    assert (project.folder / "models/package/bundles/net_batch_4/model.engine").exists()
    assert project.fast() == set()
    assert "build@net-auto-1" in project.fast("--redo", "build")
    compared = project.command("trtforge", "compare", FIRST / "reports/results.json")
    assert "No regression. Cells in common" in compared.stdout

    script = project.folder / "stages/lower.py"
    script.write_text(mine := f"{script.read_text()}# mine\n")
    said = project.command("trtforge", "upgrade").stdout
    assert [line for line in said.splitlines() if "edited" in line] == [
        "Wrote stages/lower.py. You had edited it: copy your changes over from stages/lower.py.old."
    ]
    assert script.with_name("lower.py.old").read_text() == mine
    assert (project.folder / "params.yaml").read_bytes() == (FIRST / "params.yaml").read_bytes()
    assert all((project.folder / p).read_text() == text for p, text in generated_files().items())
    assert "search@net-auto-4" in project.fast()
    assert statuses() == expected
    assert "up to date" in project.command("trtforge", "upgrade").stdout
