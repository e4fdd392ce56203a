"""A wheel, and a git URL, installed outside the checkout."""

import shutil
import sys

import pytest
from graphs import mlp, normal
from projects import ROOT, Project, command

SOURCES = ("LICENSE", "README.md", "params.yaml", "pyproject.toml", "src")


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_init_then_repro(kind, tmp_path):
    def succeed(*words, **options):
        done = command(*words, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    succeed("cp", "-r", *(ROOT / name for name in SOURCES), source)
    if kind == "wheel":
        succeed("uv", "build", "--wheel", "--out-dir", tmp_path, source)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        commit = (
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-m",
            "all",
        )
        for words in (("init",), ("add", "--all"), commit):
            succeed("git", *words, cwd=source)
        requirement = f"git+file://{source}"
    succeed(
        "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(source)
    installed = {"PYTHONPATH": str(site)}
    assert str(site) in succeed(
        sys.executable, "-c", "import trtforge; print(trtforge)", **installed
    )
    succeed("trtforge", "init", "demo", cwd=tmp_path, **installed)
    assert (tmp_path / "demo/params.yaml").read_text() == (ROOT / "params.yaml").read_text()
    project = Project(tmp_path / "demo", precisions=["fp32"]).give(mlp(), x=normal(20, 16))
    (project.repro if kind == "wheel" else project.fast)(**installed)
    assert project.rows()["fp32", 4]["status"] == "passed"


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "params.yaml").write_text("mine")
    done = command("trtforge", "init", tmp_path)
    assert (done.returncode, (tmp_path / "params.yaml").read_text()) == (1, "mine")
    assert 'already has "params.yaml"' in done.stdout
