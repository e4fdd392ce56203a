"""Projects, results and bundles, as earlier releases wrote them."""

import json
import shutil

import numpy as np
import pytest
from projects import ROOT, Project, new_dvc_project
from ruamel.yaml import YAML

from trtforge import Engine, Predictor
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.project.params.load import load_params
from trtforge.report import regressions
from trtforge.report.package.bundle import Record
from trtforge.report.results import Results, Row
from trtforge.runtime.checks import integrity
from trtforge.runtime.manifest import Manifest

FIRST, SECOND = ROOT / "tests/data/schema1", ROOT / "tests/data/schema3"
DRIVERS = {"net": "single", "detector": "single", "split": "sequence", "writer": "loop"}


def holds(new, old):
    """Whether every stored value is still there."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def stored_in(file):
    return {key: value for key, value in json.loads(file.read_text()).items() if key != "schema"}


def alike(new, old):
    """Equal, but for the last digits of a float, which depend on the processor."""
    if isinstance(old, dict):
        return new.keys() == old.keys() and all(alike(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(alike, new, old))
    return new == (pytest.approx(old, rel=1e-5) if isinstance(old, float) else old)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    shutil.unpack_archive(SECOND / "bundles.tar.xz", folder := tmp_path_factory.mktemp("bundles"))
    return {"net": FIRST / "bundle"} | {each.name.split("_")[0]: each for each in folder.iterdir()}


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda folder: folder.name)
def test_parameters_and_results_open_whole(release):
    params = load_params(release / "params.yaml").model_dump(mode="json")
    for model in params["models"].values():  # One number in the file is a range of one size.
        model["shapes"] = {axis: span["max"] for axis, span in model["shapes"].items()}
    assert holds(params, YAML(typ="safe").load(release / "params.yaml"))
    results = Results.load(file := release / "reports/results.json")
    assert holds(results.model_dump(mode="json"), stored_in(file))
    compared = regressions.compare(results, results, 0)
    assert (compared.cells, compared.regressions) == (len(results.results), [])


def test_a_stored_row_gets_the_driver_that_its_parts_or_its_timing_show():
    """Only a GPU times a loop, and a row that was not timed has no sign of one."""
    rows = stored_in(SECOND / "reports/results.json")["results"]
    rows[2]["loop"] = {"first_token_ms": 1.5, "tokens_per_second": 900.0}
    for stored in rows:
        row = Row.model_validate(stored)
        assert row.driver == DRIVERS[row.model]
        assert holds(row.model_dump(mode="json"), stored)


@pytest.mark.parametrize("model", DRIVERS)
def test_a_bundle_opens_whole_and_passes_the_checks_before_loading(bundles, model):
    integrity.check_bundle(folder := bundles[model])
    manifest, stored = Manifest.load(folder), stored_in(folder / Manifest.FILE)
    assert manifest.read_engine(folder)
    assert manifest.interface.driver.name == DRIVERS[model]
    assert manifest.interface.driver.options == (stored["interface"].pop("loop", None) or {})
    assert holds(manifest.model_dump(mode="json"), stored)
    assert holds(Record.load(folder).model_dump(mode="json"), stored_in(folder / Record.FILE))
    if model in ("detector", "writer"):
        stored = stored_in(file := folder / "preprocessing" / Preprocessing.FILE)
        stored["metadata"] = stored.pop("found")
        assert holds(Preprocessing.load(file).model_dump(mode="json"), stored)


def test_bundles_answer_on_the_cpu_as_their_release_did(bundles):
    items = {
        "detector": [SECOND / f"data/images/00{number}.png" for number in range(3)],
        "writer": (SECOND / "data/prompts.csv").read_text().splitlines()[1:],
    }
    expected = json.loads((SECOND / "answers.json").read_text())
    for model in items:
        with Predictor.load(bundles[model], device="cpu") as predictor:
            assert alike(predictor(items[model]), expected[model]), model
    with Engine.load(bundles["split"], device="cpu") as engine:
        outputs = engine.run(np.load(SECOND / "data/cells.npz")["x"][:2])
    assert alike({name: array.tolist() for name, array in outputs.items()}, expected["split"])


MY_STAGE = """  mine: # Runs last.
    cmd: echo "${note}" > mine.txt
    deps: [reports/results.json]
    outs: [mine.txt]

metrics:
"""


@pytest.mark.parametrize(
    ("release", "stage", "bundle"),
    [
        (FIRST, "search@net-auto-4", "net_batch_4"),
        (SECOND, "build@detector-fp16-2", "detector_batch_2"),
    ],
    ids=["schema1", "schema3"],
)
def test_a_project_is_told_to_upgrade_and_then_runs_with_all_that_its_owner_wrote(
    tmp_path, release, stage, bundle
):
    kept = bundle.split("_")[0]

    def statuses():
        rows = (row for row in project.results()["results"] if row["model"] == kept)
        return {(row["model"], row["precision"], row["batch"]): row["status"] for row in rows}

    project = new_dvc_project(tmp_path / "old")
    shutil.rmtree(project.folder / "stages")
    shutil.copytree(release, project.folder, dirs_exist_ok=True, ignore=lambda *_: ["bundle"])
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
    assert {file.name for file in project.folder.rglob("*.old")} == {"dvc.yaml.old", "lower.py.old"}
    assert (project.folder / "params.yaml").read_bytes() == (release / "params.yaml").read_bytes()
    assert "  mine: # Runs last." in pipeline.read_text()
    params = YAML(typ="safe").load(release / "params.yaml")
    if len(params["models"]) > 1:  # One model shows that it runs, in a fraction of the time.
        Project(project.folder, **params | {"models": {kept: params["models"][kept]}})
    assert stage in project.fast()
    assert (statuses(), (project.folder / "mine.txt").read_text()) == (expected, "it ran\n")
    assert (project.folder / f"models/package/bundles/{bundle}/model.engine").exists()
    compared = project.command("trtforge", "compare", release / "reports/results.json").stdout
    assert "No regression. Cells in common" in compared
    if release == SECOND:
        assert "The model changed" not in compared and "the accuracy of" not in compared, compared
    assert "up to date" in project.command("trtforge", "upgrade").stdout
