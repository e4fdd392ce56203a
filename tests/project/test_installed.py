"""A plain install, from a wheel and from a git URL, in an environment outside the checkout."""

import shutil
import sys

from graphs import graph, normal
from projects import ROOT, Project, command

SOURCES = ("LICENSE", "README.md", "params.yaml", "pyproject.toml", "src")
MOST_BYTES = 1.2e9
BYTECODE_RATIO = 1.5  # pip compiles every module, which would take this test a minute.
IMPORT_EVERY_TASK = """import importlib.util, sys, trtforge.tasks as tasks
assert tasks.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["torch", "transformers"]))
list(map(tasks.task_class, tasks.TASKS))
"""
NET = """(float[batch, 64] x) => (float[batch, 32] y) {
    hidden = MatMul(x, w1)  active = Relu(hidden)  y = MatMul(active, w2) }"""


def succeed(*words, **options):
    done = command(*words, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def wheel_and_git_url(folder):
    source = folder / "source"
    source.mkdir()
    succeed("cp", "-r", *(ROOT / name for name in SOURCES), source)
    succeed("uv", "build", "--wheel", "--out-dir", folder, source)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (("init",), ("add", "--all"), (*author, "commit", "-m", "all")):
        succeed("git", *words, cwd=source)
    return next(folder.glob("*.whl")), f"git+file://{source}"


def install(requirement, environment, variables):
    """The contents of trtforge's own files, once the size and the imports are checked."""
    succeed("uv", "pip", "install", "-p", environment, "--reinstall-package=trtforge", requirement)
    succeed("python", "-c", IMPORT_EVERY_TASK, **variables)
    (site,) = environment.glob("lib/*/site-packages")
    files = [file for file in site.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    sizes = (file.stat().st_size * (1 + BYTECODE_RATIO * (file.suffix == ".py")) for file in files)
    assert sum(sizes) < MOST_BYTES
    return {file: file.read_bytes() for file in files if file.is_relative_to(site / "trtforge")}


def test_a_plain_install_is_small_and_takes_an_onnx_file_to_a_bundle(tmp_path):
    """One environment serves both, since compiling its modules is much of the cost."""
    (wheel, url), environment = wheel_and_git_url(tmp_path), tmp_path / "environment"
    succeed("uv", "venv", "--python", sys.executable, environment)
    plain = {"PATH": f"{environment}/bin:/usr/bin:/bin", "PYTHONPATH": ""}
    plain["PYTHONDONTWRITEBYTECODE"] = ""
    from_wheel = install(wheel, environment, plain)
    succeed("trtforge", "init", "demo", cwd=tmp_path, **plain)
    assert (tmp_path / "demo/params.yaml").read_text() == (ROOT / "params.yaml").read_text()
    refused = command("trtforge", "run", cwd=tmp_path / "demo", **plain)
    assert (refused.returncode, "pip install 'trtforge[timm]'" in refused.stdout) == (1, True)

    package = {"allow_emulated": True}
    project = Project(tmp_path / "demo", precisions=["fp16", "int8"], package=package)
    weights = {"w1": normal(64, 64, scale=0.1), "w2": normal(64, 32, scale=0.1)}
    project.give(graph(NET, **weights), x=normal(64, 64)).repro(**plain)
    assert [row["status"] for row in project.rows().values()] == ["passed"] * 2
    assert (project.folder / "models/package/bundles/net_batch_4/manifest.json").exists()

    assert install(url, environment, plain) == from_wheel
    shutil.rmtree(tmp_path / "source")
    project.configure(precisions=["fp8", "int4", "auto"], auto={"precisions": ["fp16"]})
    project.configure(lower={"calibration": "entropy", "repair": True})
    project.model(accuracy={"relative_error": 0.3}).fast(**plain)
    assert [row["status"] for row in project.rows().values()] == ["passed"] * 3


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "params.yaml").write_text("mine")
    done = command("trtforge", "init", tmp_path)
    assert (done.returncode, (tmp_path / "params.yaml").read_text()) == (1, "mine")
    assert 'already has "params.yaml"' in done.stdout
