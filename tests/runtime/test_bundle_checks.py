"""What a bundle checks of itself on the GPU that loads it."""

import json
import shutil

import pytest
from graphs import mlp, normal, two_stage
from projects import Project, command

from trtforge import Engine, Predictor, TrtforgeError
from trtforge.core.stored import sha256
from trtforge.runtime.checks import integrity
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt.runner import Runner

pytestmark = pytest.mark.gpu
BUNDLE = "models/package/bundles/net_batch_4"


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """Of two models that differ only in their weights."""
    folders = [tmp_path_factory.mktemp("bundle") for _ in range(2)]
    for seed, folder in enumerate(folders):
        Project(folder).give(mlp(seed), x=normal(20, 16)).until("package")
    return [folder / BUNDLE for folder in folders]


def resealed(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["sha256"] = {name: sha256(bundle / name) for name in manifest["sha256"]}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    (bundle / integrity.CHECKSUMS).unlink()
    integrity.write_checksums(bundle)
    return bundle


@pytest.mark.parametrize("left_out", [[], ["self_check.json"]])
def test_a_wrong_engine_with_valid_checksums_is_refused(bundles, left_out, tmp_path):
    bundle = shutil.copytree(bundles[0], tmp_path / "bundle", ignore=lambda *_: left_out)
    done = command("trtforge", "verify", resealed(bundle))
    assert (done.returncode, "None of" in done.stdout) == (0, True), done.stdout
    shutil.copyfile(bundles[1] / "model.engine", bundle / "model.engine")
    done = command("trtforge", "verify", resealed(bundle))
    assert (done.returncode, "gives wrong outputs on" in done.stdout) == (1, True), done.stdout
    for load in (Engine.load, Predictor.load, Engine.load):
        with pytest.raises(TrtforgeError, match='Output "y" is off by'):
            load(bundle)


def test_only_the_first_load_on_each_card_runs_the_engine(bundles, monkeypatch, tmp_path):
    runs, run, gpu = [], Runner.run, cuda.find_gpu()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Runner, "run", lambda *given: runs.append(1) or run(*given))
    counts = []
    for build in ("580.1", "580.1", "590.2", "590.2"):
        monkeypatch.setattr(cuda, "driver_build", lambda build=build: f"{gpu.name} {build}")
        Engine.load(bundles[0])
        counts.append(len(runs))
    assert counts == [1, 1, 2, 2]


def test_each_engine_of_a_split_model_is_checked_and_put_under_load(project):
    row = project.give(two_stage(), x=normal(20, 12, 8)).until("package").rows()["fp16", 4]
    assert (row["load_test"]["runs"] >= 3000, row["load_test"]["wrong"]) == (True, 0)
    check = json.loads((project.folder / BUNDLE / "self_check.json").read_text())
    assert [case["part"] for case in check["cases"]] == [0, 2]
    done = command("trtforge", "verify", project.folder / BUNDLE)
    assert done.returncode == 0, done.stdout
