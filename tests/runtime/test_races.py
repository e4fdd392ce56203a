"""The safe launch and the load test, on an engine that is known to race."""

import contextlib
import ctypes
import subprocess
from importlib import metadata

import pytest
import racing

from trtforge.evaluate.validate import engine as on_gpu
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator
from trtforge.report.package.bundle import SAFE_LAUNCH
from trtforge.runtime.gpu import cuda

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


@pytest.fixture(scope="module")
def validate(tmp_path_factory):
    """Validates in this process, so that a test can change how engines are launched."""
    if cuda.find_gpu().capability != (9, 0):
        pytest.skip("needs a Hopper GPU, on which this engine is known to race")
    project = racing.rebuild_on_one_stream(racing.resnet18(tmp_path_factory.mktemp("race")))

    def run():
        with contextlib.chdir(project.folder):
            cell = Cell("net", "fp16", 8)
            settings = cell.settings("validate")
            validator = open_validator(settings, 8, cell.dataset, cell.prepared, cell.reference)
            job = cell.engine, settings.gpu, settings.runs_under_load, tmp_path_factory.mktemp("r")
            recording, found = on_gpu.run_engine(validator, *job)
            print(found.load_test)
            return validator.judge_recording(recording).problems, found.load_test

    return run


def test_with_the_safe_launch_no_run_differs(validate):
    problems, load_test = validate()
    assert (problems, load_test.differing, load_test.programmatic_edges > 0) == ([], 0, True)


def test_without_it_validation_fails_ten_times_of_ten(validate, monkeypatch):
    monkeypatch.setattr(cuda, "use_full_dependencies", lambda graph: 0)
    for _ in range(10):
        (problem,), load_test = validate()
        assert problem.startswith(f"On a busy GPU, {load_test.wrong:,} of {load_test.runs:,} runs")


def test_an_engine_that_cannot_be_captured_is_safe_too(validate, monkeypatch):
    monkeypatch.setattr(cuda.Stream, "capture", lambda stream, work: None)
    problems, load_test = validate()
    assert (problems, load_test.differing, load_test.programmatic_edges) == ([], 0, None)


def test_the_header_in_a_bundle_makes_a_launch_safe(validate, monkeypatch, tmp_path):
    files = metadata.distribution("nvidia-cuda-runtime").files
    include = next(file for file in files if file.name == "cuda.h").locate().parent
    source = f"""#include "{SAFE_LAUNCH}"
        extern "C" int edit(CUgraph graph) {{ return trtforge::use_full_dependencies(graph); }}"""
    flags = ["-shared", "-fPIC", f"-I{include}", "-o", tmp_path / "edit.so", "-x", "c++", "-"]
    subprocess.run(["g++", *flags], input=source, text=True, check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    edit, statuses = ctypes.CDLL(str(tmp_path / "edit.so")).edit, set()

    def in_cpp(graph):
        statuses.add(edit(ctypes.c_void_p(int(graph))))
        return 0

    monkeypatch.setattr(cuda, "use_full_dependencies", in_cpp)
    problems, load_test = validate()
    assert (problems, load_test.differing, statuses) == ([], 0, {0})
