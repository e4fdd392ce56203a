"""`trtforge run` beside `dvc repro`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from graphs import mlp, normal
from projects import Project, command, new_dvc_project, stages_run

import trtforge

SETTINGS = {"precisions": ["fp16"], "batch_sizes": [1, 4]}
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
FAN_IN = {"report", "gate", "package"}


def without_times(rows):
    kept = ("status", "validated_on", "gpu", "accuracy", "engine", "engine_sha256", "weight_share")
    return {cell: [row[key] for key in kept] for cell, row in rows.items()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = new_dvc_project(tmp_path_factory.mktemp("run") / "my project", **SETTINGS)
    project.printed = project.give(mlp(), x=normal(20, 16)).command("trtforge", "run").stdout
    return project


@pytest.fixture
def project(finished, tmp_path):
    return Project(shutil.copytree(finished.folder, tmp_path / "my copy"), **SETTINGS)


def test_progress_has_the_time_left_and_ends_in_the_report(finished):
    assert " s left." in finished.printed
    assert "validate@net-fp16-4: passed on " in finished.printed
    assert "Every model has a passing engine" in finished.printed


def test_each_command_leaves_the_other_nothing_and_both_give_the_same_rows(project, finished):
    assert project.repro() == {"probe"}
    assert list(json.loads(project.command("dvc", "status", "--json").stdout)) == ["probe"]
    assert "build@net-fp16-4" in project.repro("--force", XDG_CACHE_HOME=str(project.folder / ".c"))
    assert without_times(project.rows()) == without_times(finished.rows())
    lock = (project.folder / "dvc.lock").read_text()
    assert project.fast() == set()
    assert (project.folder / "dvc.lock").read_text() == lock


def test_each_command_restores_what_the_other_put_in_the_run_cache(project):
    assert "build@net-fp16-2" in project.configure(batch_sizes=[2]).repro()
    (project.folder / "dvc.lock").unlink()
    shutil.rmtree(project.folder / "models")
    assert project.fast() <= FAN_IN
    (project.folder / "dvc.lock").unlink()
    assert project.configure(batch_sizes=[1]).repro() <= FAN_IN | {"probe"}


def test_push_pull_and_metrics_diff(project, tmp_path):
    def succeed(where, *words):
        done = where.command(*words)
        assert done.returncode == 0, done.stdout
        return done.stdout

    succeed(project, "dvc", "remote", "add", "--default", "shared", tmp_path / "remote")
    succeed(project, "dvc", "push")
    succeed(project, "git", "add", "--all")
    assert "report.html" not in succeed(project, *GIT, "commit", "--message", "results")
    command("git", "clone", project.folder, tmp_path / "clone")
    clone = Project(tmp_path / "clone", **SETTINGS)
    succeed(clone, "dvc", "pull")
    assert clone.fast() == set()
    clone.configure(precisions=["bf16"], batch_sizes=[4]).fast()
    changes = json.loads(succeed(clone, "dvc", "metrics", "diff", "--json"))
    assert changes["reports/metrics.json"]["net.bf16.batch_4.relative_error"]["new"] > 0


def test_pinning_one_batch_size_reruns_no_other_and_a_search_can_be_forced(project):
    def searches(ran):
        return {name for name in ran if name.startswith("search")}

    project.configure(precisions=["fp16", "auto"], auto={"precisions": ["fp16"]})
    ran = project.fast()
    assert searches(ran) == {"search@net-auto-1", "search@net-auto-4"}
    assert not [name for name in ran if "fp16" in name]
    ran = project.model(recipes={4: {"precision": "bf16"}}).fast()
    assert "build@net-auto-4" in ran
    assert {name for name in ran - FAN_IN if not name.endswith("auto-4")} == set()
    done = project.command("dvc", "repro", "-f", "-s", "search@net-auto-1")
    assert 'Tried {"precision": "fp16"}' in done.stdout
    done = project.command("trtforge", "run", "--redo", "search")
    assert 'search@net-auto-1: Tried {"precision": "fp16"}' in done.stdout


def test_the_cells_of_a_dynamic_engine_share_one_search_until_it_is_forced(project):
    project.configure(
        precisions=["auto"], auto={"precisions": ["fp16"]}, build={"profile": "dynamic"}
    )
    for flags in ((), ("--redo", "search")):
        printed = project.command("trtforge", "run", *flags).stdout
        assert printed.count('Tried {"precision": "fp16"}') == 1, printed
    assert len({row["engine"] for row in project.rows().values()}) == 1
    # DVC keeps them, so a new batch size within the range needs no cache of the user's.
    ran = project.configure(batch_sizes=[1, 2, 4]).fast(XDG_CACHE_HOME=str(project.folder / ".c"))
    assert {name for name in ran - FAN_IN if not name.endswith("-2")} == set()
    assert len({row["engine_sha256"] for row in project.rows().values()}) == 1


def test_a_change_to_the_schema_of_the_parameters_reruns_nothing(project, tmp_path):
    library = shutil.copytree(Path(trtforge.__file__).parent, tmp_path / "site/trtforge")
    for name, expected in (
        ("project/params/schema.py", set()),
        ("project/steps/baseline.py", {"baseline"}),
    ):
        with (library / name).open("a") as module:
            module.write("# changed\n")
        ran = project.fast(PYTHONPATH=str(library.parent))
        assert {stage.split("@")[0] for stage in ran - FAN_IN} == expected


def test_a_new_stage_is_one_module_and_one_declaration(project, tmp_path):
    library = shutil.copytree(Path(trtforge.__file__).parent, tmp_path / "site/trtforge")
    guide = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    module, declaration = (block.split("```")[0] for block in guide.split("```python\n")[1:3])
    (library / "project/steps/count.py").write_text(module)
    with (library / "project/declared/models.py").open("a") as file:
        file.write(declaration)
    changed = {"PYTHONPATH": str(library.parent)}
    assert "Wrote stages/count.py" in project.command("trtforge", "upgrade", **changed).stdout
    assert project.fast(**changed) - FAN_IN == {"count@net"}
    assert (project.folder / "models/count/net/nodes.txt").read_text() == "4\n"
    assert project.repro(**changed) == {"probe"}


def test_a_failure_is_one_message_and_keeps_the_finished_stages(project):
    done = project.give(mlp(seed=1), x=normal(20, 15)).command("trtforge", "run", "--quiet")
    assert done.returncode == 1
    assert done.stdout.startswith('error: model "net": input "x" is float32 [batch, 16]')
    assert not (project.folder / "reports/results.json").exists()
    assert "export@net" not in project.give(x=normal(20, 16)).fast()


def test_stages_of_the_users_own_are_left_to_dvc(project):
    file = project.folder / "dvc.yaml"
    own = (
        "  publish:\n    cmd: cp models/gate/passed out\n    deps: [models/gate]\n    outs: [out]\n"
    )
    file.write_text(file.read_text().replace("\nmetrics:", f"{own}\nmetrics:"))
    assert project.fast() == {"probe", "publish"}
    file.write_text(file.read_text().replace("  baseline:\n", "  baseline:\n    frozen: true\n"))
    done = project.command("trtforge", "run")
    assert 'your own changes to "baseline", so DVC runs it' in done.stdout
    assert (done.returncode, stages_run(done.stdout)) == (0, {"probe"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--version"], "trtforge 0."),
        (["run", "--redo", "serch"], 'Did you mean "search"'),
        (["run", "--workers", "2"], "goes with --scheduler"),
        (["-v", "run"], "Stage 'export@net' has not changed."),
    ],
)
def test_options(project, words, message):
    assert message in project.command("trtforge", *words).stdout


def test_outside_a_project_the_way_in_is_named(tmp_path):
    for word in ("run", "upgrade"):
        assert "trtforge init" in command("trtforge", word, cwd=tmp_path).stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("stage", "unused"),
    [
        ("search", ["numpy", "onnx"]),
        ("lower", ["torch", "tensorrt_rtx"]),
        ("validate", ["torch", "onnx_ir"]),
        ("benchmark", ["onnx", "onnxruntime", "torch"]),
        ("gate", ["onnx", "onnxruntime", "plotly", "dvc"]),
    ],
)
def test_a_stage_imports_nothing_heavy_that_it_does_not_use(project, stage, unused):
    script = (
        "import sys; from trtforge.project import Cell; "
        f"Cell('net', 'fp16', 4).run('{stage}'); print([n for n in {unused} if n in sys.modules])"
    )
    cold = {"XDG_CACHE_HOME": str(project.folder / ".cold")}
    assert project.command(sys.executable, "-c", script, **cold).stdout.endswith("[]\n")


def test_a_fork_server_imports_no_framework_for_a_model_that_has_none(project):
    script = project.folder / "stages/package.py"
    heavy = '[n for n in ("torch", "distributed", "onnx_ir", "plotly") if n in sys.modules]'
    script.write_text(f"{script.read_text()}\nimport sys\nprint('It has', {heavy})\n")
    assert "It has []" in project.command("trtforge", "run").stdout
