"""Real DVC runs only the stages that a change touches."""

import json
import shutil
from pathlib import Path

import pytest
from graphs import mlp, normal
from projects import BUILT, QUICK, Project, stages_run

import trtforge
from trtforge.project.declared import PIPELINE
from trtforge.runtime.tensorrt import library

FAN_IN = {"probe", "report", "gate", "package"}


def cell(precision, batch):
    return {
        f"{name}@net-{precision}-{batch}"
        for name, stage in PIPELINE.items()
        if len(stage.over) == 3
    }


def kinds(stages):
    return {stage.split("@")[0] for stage in stages}


def stale(project, **environment):
    """The stages that DVC finds out of date once the probe has run, but for the last few."""
    assert project.command("trtforge", "stage", "stages/probe.py", **environment).returncode == 0
    return kinds(json.loads(project.command("dvc", "status", "--json").stdout)) - FAN_IN


@pytest.fixture
def project(built, tmp_path):
    return Project(shutil.copytree(built.folder, tmp_path / "my copy"), **BUILT)


def test_a_metric_is_tried_before_any_engine_is_built(project):
    (project.folder / "own.py").write_text("def broken(samples):\n    return 1 / 0\n")
    done = project.model(metric="own:broken").configure(batch_sizes=[2]).command("dvc", "repro")
    assert "own:broken failed" in done.stdout
    assert "build" not in kinds(stages_run(done.stdout))


def test_new_cells_run_alone_leave_the_report_and_come_back_from_the_cache(project):
    assert project.configure(batch_sizes=[4, 2]).repro() == FAN_IN | cell("fp32", 2) | {
        "baseline@net-2"
    }
    everything = project.rows()
    assert set(everything) == {("fp32", 4), ("fp32", 2)}
    new = cell("TF32", 2) | {"support@TF32"}
    new |= {f"{name}@net-TF32" for name in ("lower", "dynamic_search", "dynamic_build")}
    assert project.configure(precisions=["TF32"], batch_sizes=[2]).repro() == FAN_IN | new
    assert set(project.rows()) == {("tf32", 2)}
    shutil.rmtree(project.folder / "models")
    assert project.configure(precisions=["fp32"], batch_sizes=[4, 2]).repro() <= FAN_IN
    assert project.rows() == everything


def test_a_setting_reruns_only_its_own_stage(project):
    timing = {"warmup_ms": 0, "duration_s": 0, "iterations": 3}
    assert stale(project.configure(benchmark=timing)) == {"benchmark", "baseline"}
    project.configure(benchmark=QUICK)
    assert stale(project.model(accuracy={"relative_error": 5e-5})) == {"validate"}


def test_new_weights_rebuild_and_the_old_ones_restore(project):
    before = project.rows()["fp32", 4]
    assert kinds(project.give(mlp(seed=1)).fast()) >= {
        "export",
        "reference",
        "lower",
        "build",
        "validate",
    }
    assert project.rows()["fp32", 4]["engine_sha256"] != before["engine_sha256"]
    assert project.give(mlp()).repro() <= FAN_IN
    assert project.rows()["fp32", 4] == before


def test_new_data_is_validated_on_without_a_new_export_or_engine(project):
    ran = kinds(project.give(x=normal(24, 16)).fast())
    assert ran >= {"dataset", "reference", "validate", "benchmark"}
    assert ran.isdisjoint({"export", "build"})
    assert project.rows()["fp32", 4]["accuracy"]["samples"] == 24


def test_changed_code_reruns_the_stages_that_use_it(project, tmp_path):
    with (project.folder / "stages/lower.py").open("a") as script:
        script.write("# changed\n")
    assert stale(project) == {"lower"}
    library = shutil.copytree(Path(trtforge.__file__).parent, tmp_path / "site/trtforge")
    with (library / "evaluate/validate/floats.py").open("a") as module:
        module.write("# changed\n")
    assert stale(project, PYTHONPATH=str(library.parent)) == {"lower", "validate"}


def test_another_tensorrt_version_rebuilds_the_engines(project, tmp_path):
    """Only the version that the installer recorded is another."""
    name = library.choose("auto", has_gpu=True).name
    record = tmp_path / f"site/{name.replace('-', '_')}_cu13-99.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-cu13\nVersion: 99.0\n")
    assert stale(project, PYTHONPATH=str(record.parent)) >= {"check", "prepare", "support", "build"}
    assert stale(project) == set()


def test_metrics_plots_and_experiments(project):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    project.command("git", "add", "--all")
    assert project.command("git", *identity, "commit", "--message", "first").returncode == 0
    names = {
        f"GIT_{who}_{what}": "t@example.com"
        for who in ("AUTHOR", "COMMITTER")
        for what in ("NAME", "EMAIL")
    }
    done = project.command("dvc", "exp", "run", "-S", "precisions=[tf32]", **names)
    assert done.returncode == 0, done.stdout
    changes = json.loads(project.command("dvc", "metrics", "diff", "--json").stdout)
    assert changes["reports/metrics.json"]["net.tf32.batch_4.relative_error"]["new"] > 0
    assert project.command("dvc", "plots", "show").returncode == 0
    assert "net tf32 4" in (project.folder / "dvc_plots/index.html").read_text()


def test_a_run_that_stops_early_leaves_no_report_to_be_believed(project):
    done = project.give(x=normal(20, 15)).command("dvc", "repro")
    assert done.returncode != 0
    assert 'error: model "net": input "x" is float32 [batch, 16]' in done.stdout
    assert "Traceback" not in done.stdout
    assert not (project.folder / "reports/results.json").exists()
    assert (project.folder / "reports/stale/results.json").exists()
    project.give(x=normal(20, 16)).repro()
    assert project.rows()["fp32", 4]["status"] == "passed"
    assert not (project.folder / "reports/stale").exists()


def test_results_that_a_partial_run_leaves_behind_are_not_reported(project):
    project.give(mlp(seed=1)).repro("export")
    skipped = project.command("dvc", "repro", "--downstream", "report")
    assert "has not run since models/export/net changed" in skipped.stdout
    stages = project.folder / "dvc.yaml"
    stages.write_text(
        stages.read_text().replace("  validate:\n", "  validate:\n    frozen: true\n")
    )
    frozen = project.give(mlp()).model(accuracy={"relative_error": 1e-12}).command("dvc", "repro")
    assert "validate@net-fp32-4 has not run since models/keys/validate" in frozen.stdout
    assert not (project.folder / "reports/results.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"precisions": "fp16"}, "params.yaml needs the key `precisions`, with a list"),
        ({"batch_sizes": 8}, "params.yaml needs the key `batch_sizes`, with a list"),
        ({"batch_sizes": [4, 4]}, "4 is listed twice"),
        ({"models": "net"}, "expected list/dictionary"),
        ({"models": {"a$(touch hit)": {"source": "x", "data": "y"}}}, "Rename it"),
    ],
)
def test_a_bad_list_stops_with_its_name(project, change, message):
    done = project.configure(**change).command("dvc", "repro")
    assert done.returncode != 0
    assert message in " ".join(done.stdout.split())
    assert "Traceback" not in done.stdout
    assert not (project.folder / "hit").exists()


@pytest.mark.parametrize("key", ["models", "precisions", "batch_sizes"])
def test_a_misspelt_list_stops_with_its_name_on_a_line_of_its_own(project, key):
    project.params[key[:-1]] = project.params.pop(key)
    done = project.configure().command("dvc", "repro")
    assert done.returncode != 0
    assert f"\nparams.yaml needs the key `{key}`" in done.stdout
