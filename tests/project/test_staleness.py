"""Nothing that is out of date is restored, reused or believed."""

import shutil

import pytest
from graphs import mlp, normal
from projects import BUILT, Project

LONG = "a-model-whose-name-is-so-long-that-yaml-folds-its-paths"
LOADER = """import importlib, sys
importlib.import_module("lib." + "other")
sys.path.insert(0, "lib")
import sizes
"""
ROWS = """
import numpy
def rows():
    yield from numpy.random.default_rng(0).normal(size=(sizes.COUNT, 16)).astype("f")
"""


@pytest.fixture
def project(built, tmp_path):
    return Project(shutil.copytree(built.folder, tmp_path / "copy"), **BUILT)


def succeed(project, *words):
    done = project.command(*words)
    assert done.returncode == 0, done.stdout


def bundles(project):
    return [folder.name for folder in project.folder.glob("models/package/bundles/*")]


@pytest.mark.parametrize("command", ["dvc repro", "trtforge run"])
def test_bundles_that_the_gate_now_refuses_do_not_come_back(project, tmp_path, command):
    succeed(project, "dvc", "remote", "add", "--default", "shared", tmp_path / "remote")
    succeed(project, "dvc", "push")
    shutil.rmtree(project.folder / "models")
    shutil.rmtree(project.folder / ".dvc/cache")
    succeed(project, "dvc", "pull")
    assert bundles(project) == ["net_batch_4"]

    for _ in range(2):  # A closed gate fails every run.
        done = project.configure(gate={"max_engine_mib": 1e-4}).command(*command.split())
        assert (done.returncode != 0, "gate.max_engine_mib is 0.0001" in done.stdout) == (
            True,
            True,
        )
    for restore in ("checkout", "push", "pull"):
        succeed(project, "dvc", restore)
        assert bundles(project) == []
        assert not project.rows()["fp32", 4]["recommended"]
    succeed(project.configure(gate={}), *command.split())
    assert bundles(project) == ["net_batch_4"]


def test_modules_that_only_running_the_loader_finds_are_tracked(project):
    (project.folder / "lib").mkdir()
    (project.folder / "lib/sizes.py").write_text("COUNT = 20\n")
    (project.folder / "lib/other.py").write_text("")
    (project.folder / "loading.py").write_text(LOADER + ROWS)
    project.model(data="loading:rows").fast()
    assert project.fast() == set()
    assert {"lib/other.py", "lib/sizes.py"} <= set(project.read("dataset/net/reads.json")["paths"])
    (project.folder / "lib/sizes.py").write_text("COUNT = 120\n")
    assert "dataset@net" in project.fast()
    assert project.rows()["fp32", 4]["accuracy"]["samples"] == 120
    assert project.repro() == {"probe"}


def test_an_upgrade_of_a_library_that_a_loader_imports_reruns_it(project, tmp_path):
    site = tmp_path / "site-packages"

    def install(version, count):
        shutil.rmtree(site, ignore_errors=True)
        (record := site / f"sizes-{version}.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: sizes\nVersion: {version}")
        (record / "top_level.txt").write_text("sizes\n")
        (site / "sizes.py").write_text(f"COUNT = {count}\n")
        project.fast(PYTHONPATH=str(site))
        return project.rows()["fp32", 4]["accuracy"]["samples"]

    (project.folder / "loading.py").write_text("import sizes" + ROWS)
    project.model(data="loading:rows")
    assert (install("1.0", 20), install("2.0", 120)) == (20, 120)


def test_a_result_of_older_calibration_samples_is_not_reported(project):
    stages = project.folder / "dvc.yaml"
    stages.write_text(stages.read_text().replace("  lower:\n", "  lower:\n    frozen: true\n"))
    done = project.give(x=normal(20, 16, seed=1)).command("dvc", "repro")
    assert "has not run since models/dataset/net/calibration changed" in done.stdout
    assert not (project.folder / "reports/results.json").exists()


def test_a_damaged_artifact_with_a_long_path_is_made_again(project):
    project.configure(models={LONG: project.params["models"]["net"]}).fast()
    engine = project.folder / project.rows()["fp32", 4]["engine"]
    manifest = engine.with_name("manifest.json").read_bytes()
    stored = (f for f in (project.folder / ".dvc/cache/files").rglob("*") if f.is_file())
    (victim,) = (file for file in stored if file.read_bytes() == manifest)
    victim.chmod(0o644)
    victim.write_bytes(manifest[::-1])
    shutil.rmtree(project.folder / "models")
    done = project.command("trtforge", "run")
    assert f"the cached models/engines/{LONG}/fp32/4 is damaged" in done.stdout
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "words", ["diagnose net fp32", "conformance --model net", "predict net x", "compare HEAD"]
)
def test_a_command_notices_that_the_source_has_changed(project, words):
    done = project.give(mlp(seed=1)).command("trtforge", *words.split())
    assert (done.returncode, "is older than" in done.stdout) == (1, True), done.stdout


def test_a_precision_has_one_folder_however_it_is_spelled(project):
    project.configure(precisions=["FP32"]).fast()
    names = [path.name for path in (project.folder / "models").rglob("*") if path.is_dir()]
    assert ("FP32" in names, "fp32" in names) == (True, False)


def test_a_model_that_is_swapped_after_the_probe_is_never_packaged(project):
    probe, shipped = project.folder / "stages/probe.py", project.rows()["fp32", 4]["engine_sha256"]
    plain = probe.read_text()
    project.give(mlp(seed=2))
    (project.folder / "data/net.onnx").rename(project.folder / "other.onnx")
    swap = "; __import__('os').replace('other.onnx', 'data/net.onnx')"
    probe.write_text(plain.replace("probe.run(cell)", f"probe.run(cell){swap}"))
    done = project.give(mlp()).command("dvc", "repro", "--force")
    assert 'error: model "net": data/net.onnx changed during the run' in done.stdout
    assert done.returncode != 0
    probe.write_text(plain)
    project.give(mlp()).fast()
    assert project.rows()["fp32", 4]["engine_sha256"] == shipped


def test_the_run_cache_restores_a_loaders_samples_only_for_the_file_that_it_read(project):
    def made(count):
        project.give(x=normal(count, 16))
        shutil.rmtree(project.folder / "models/dataset")
        ran = project.repro("dataset")
        return "dataset@net" in ran, project.read("dataset/net/dataset.json")["evaluation_samples"]

    loader = "import numpy\ndef rows():\n    yield numpy.load('data/samples.npz')['x']\n"
    (project.folder / "loading.py").write_text(loader)
    project.model(data="loading:rows")
    assert [made(count) for count in (20, 30, 20)] == [(True, 20), (True, 30), (False, 20)]
