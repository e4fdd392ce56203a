"""A stage's result is not stored if an input changes between the probe and the stage's end."""

import contextlib
import os
import shutil
import sys

import numpy as np
import pytest
from graphs import mlp, normal
from projects import Project

from trtforge import TrtforgeError
from trtforge.project import Cell, versions
from trtforge.project.declared import PIPELINE
from trtforge.project.script import run_script

# The keys that name it, the file that changes, and a stage that reads it.
INPUTS = {
    "model": ({}, "data/net.onnx", "export"),
    "data": ({}, "data/samples.npz", "dataset"),
    "image": ({"data": "data/images"}, "data/images/cats/file", "dataset"),
    "calibration": ({"calibration_data": "data/file.npy"}, "data/file.npy", "dataset"),
    "labels": ({"labels": "data/file"}, "data/file", "dataset"),
    "classes": ({"classes": "data/file"}, "data/file", "dataset"),
    "tokenizer": ({"tokenizer": "data/images"}, "data/images/cats/file", "dataset"),
    "checkpoint": ({"source": "own:make", "checkpoint": "data/file"}, "data/file", "export"),
    "code": ({"source": "own:make"}, "own.py", "export"),
    "loader": ({"data": "own:rows", "depends_on": ["data/file"]}, "data/file", "dataset"),
    "metric": ({"metric": "own:metric"}, "own.py", "validate"),
    "plugin": ({"plugins": ["data/file"]}, "data/file", "build"),
    "operators": ({"onnxruntime_ops": ["data/file"]}, "data/file", "reference"),
    "packaged operators": ({"onnxruntime_ops": ["data/file"]}, "data/file", "package"),
}
CELL = Cell("net", "fp16", 4)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project").give(mlp(), x=normal(8, 16))
    (project.folder / "data/images/cats").mkdir(parents=True)
    for name in ("data/file", "data/file.npy", "data/images/cats/file", "own.py"):
        (project.folder / name).write_text("first = 1\n")
    with contextlib.chdir(project.folder):
        yield project


@contextlib.contextmanager
def replaced(path):
    """By moving, so that it comes back with its own inode and time."""
    shutil.move(path, "aside")
    if os.path.isdir("aside"):  # noqa: PTH112
        shutil.copytree("aside", path)
    else:
        path.write_text("other = 2\n")
    yield
    (shutil.rmtree if path.is_dir() else os.unlink)(path)
    shutil.move("aside", path)


def writing(stage):
    return CELL.writing(PIPELINE[stage].path(CELL))


@pytest.mark.parametrize("case", INPUTS)
def test_an_input_that_is_replaced_before_or_during_its_stage_is_refused(project, case):
    keys, name, stage = INPUTS[case]
    project.model(**keys).stage("probe")
    file, named = project.folder / name, name.removesuffix("/cats/file")
    refusal = f"{named}.* changed during the run"
    with replaced(file), pytest.raises(TrtforgeError, match=refusal), writing(stage):
        pytest.fail("the stage started")
    with pytest.raises(TrtforgeError, match=refusal), writing(stage), replaced(file):
        pass
    assert not PIPELINE[stage].path(CELL).exists()
    with writing(stage):
        pass
    assert PIPELINE[stage].path(CELL).exists()


def add_and_remove(folder):
    (folder / "data/images/cats/new").touch()
    (folder / "data/images/cats/new").unlink()


def swap_parent(folder):
    with replaced(folder / "data"):
        pass


def swap_link(folder):
    for target in ("models", "data"):
        (folder / "link").unlink()
        (folder / "link").symlink_to(target)


@pytest.mark.parametrize("change", [add_and_remove, swap_parent, swap_link])
def test_so_is_a_folder_or_a_link_on_the_way_to_it(project, change):
    (project.folder / "link").symlink_to("data")
    project.model(data="link/images").stage("probe")
    with pytest.raises(TrtforgeError, match="changed during the run"), writing("dataset"):
        change(project.folder)


def test_other_files_may_change_meanwhile(project):
    project.model(data="data/images").stage("probe")
    os.utime("data/images/cats/file")
    with writing("dataset") as out:
        np.save("data/unused.npy", [1])
        (project.folder / "data/images/.DS_Store").touch()
        (out / "made").touch()
    assert (CELL.dataset / "made").exists()


def test_dvc_may_link_to_a_file_in_its_cache_meanwhile(project):
    (model := project.folder / "data/net.onnx").chmod(0o444)
    project.stage("probe")
    with writing("export"):
        os.link(model, "same content")
    with pytest.raises(TrtforgeError, match="changed during"), writing("export"), replaced(model):
        pass


def test_work_that_a_refused_stage_kept_is_not_found_again(project):
    project.model(onnxruntime_ops=["data/file"]).stage("probe")
    before = CELL.settings("validate").fingerprint
    with writing("validate"):
        pass
    assert CELL.settings("validate").fingerprint == before
    with pytest.raises(TrtforgeError), writing("validate"), replaced(project.folder / "data/file"):
        pass
    assert CELL.settings("validate").fingerprint != before


def test_a_script_that_is_edited_after_the_probe_is_refused(project):
    (script := PIPELINE["export"].script).parent.mkdir()
    script.write_text("def main(cell): pass\n")
    project.stage("probe")
    script.write_text("def main(cell): raise SystemExit\n")
    with pytest.raises(TrtforgeError, match=r"stages/export\.py changed during the run"):
        run_script(script, CELL)


def test_so_is_a_library_that_is_upgraded_meanwhile(project, tmp_path, monkeypatch):
    project.stage("probe")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    # A stage is a process of its own, which has not asked for any version yet.
    monkeypatch.setattr(versions, "_version", versions._version.__wrapped__)
    with pytest.raises(TrtforgeError, match="the library onnx changed"), writing("export"):
        (record := tmp_path / "site/onnx-99.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: onnx\nVersion: 99\n")
