"""A function of the user's is run again when what it reads has changed, and only then."""

import contextlib
import errno
import json
import os
import py_compile
import shutil
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import onnx
import pytest
from graphs import graph, mlp, normal
from onnx import numpy_helper
from projects import Project
from safetensors.numpy import save_file

from trtforge import TrtforgeError
from trtforge.core.samples import SampleSet
from trtforge.core.tracing import watch
from trtforge.project import Cell
from trtforge.project.declared import PIPELINE
from trtforge.project.provenance import files_read_by_export
from trtforge.project.run.jobs import Job
from trtforge.project.run.placement import Demand
from trtforge.project.run.sent_files import check_reads, files_to_send


def rows(seed):
    return normal(12, 16, seed=seed)


def save_raw(array, path):
    array.tofile(path)


def save_hdf5(array, path):
    with h5py.File(path, "w") as file:
        file["x"] = array


def save_graph(array, path):
    model = graph("() => (float[12, 16] y) { y = Identity(w) }")
    model.graph.initializer.append(numpy_helper.from_array(array, "w"))
    onnx.save(model, path)


RAW = "np.frombuffer({}, 'f').reshape(-1, 16)"
# How a file is written, and an expression that reads it from PATH.
READERS = {
    "open": (save_raw, RAW.format("open(PATH, 'rb').read()")),
    "memmap": (save_raw, "np.memmap(PATH, 'f').reshape(-1, 16)"),
    "safetensors": (
        lambda array, path: save_file({"x": array}, path),
        "__import__('safetensors').safe_open(PATH, 'np').get_tensor('x')",
    ),
    "h5py": (save_hdf5, "__import__('h5py').File(PATH, 'r')['x'][:]"),
    "h5py for updating": (save_hdf5, "__import__('h5py').File(PATH, 'r+')['x'][:]"),
    "onnxruntime": (
        save_graph,
        "__import__('onnxruntime').InferenceSession(PATH).run(None, {})[0]",
    ),
    "grandchild": (
        save_raw,
        RAW.format("subprocess.check_output(['sh', '-c', 'cat \"$0\" | cat', PATH])"),
    ),
    "thread": (
        save_raw,
        "ThreadPoolExecutor().submit(np.fromfile, PATH, 'f').result().reshape(-1, 16)",
    ),
}
HEAD = """import glob, os, pathlib, subprocess
from concurrent.futures import ThreadPoolExecutor
import numpy as np
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("checked"), precisions=["fp32"], batch_sizes=[1, 4])
    return project.give(mlp(), x=rows(0)).until("check")


@pytest.fixture
def project(checked, tmp_path):
    folder = shutil.copytree(checked.folder, tmp_path / "all/project")
    return Project(folder, precisions=["fp32"], batch_sizes=[1, 4])


def write_module(project, body):
    (project.folder / "own.py").write_text(HEAD + textwrap.dedent(body))


def loading(project, expression, before=""):
    write_module(project, f"{before}\ndef rows():\n    yield np.array({expression})\n")
    return project.model(data="own:rows")


def key(project, name="dataset-net"):
    """What DVC compares, to tell whether to run the stage."""
    project.stage("probe")
    return project.read(f"keys/{name}.json")


def settled(project, stage="dataset", *cell):
    """Run a stage anew, see that a second run would do nothing, and give its key."""
    sys.modules.pop("own", None)
    before = key(project, name := "-".join([stage, "net", *cell[:1]]))
    project.stage(stage, "net", *cell)
    assert key(project, name) == before
    return before


@pytest.mark.parametrize("reader", READERS)
def test_a_file_is_tracked_whichever_library_reads_it(project, reader):
    save, expression = READERS[reader]
    save(rows(1), str(project.folder / "rows.bin"))
    before = settled(loading(project, expression, "PATH = 'rows.bin'"))
    save(rows(2), str(project.folder / "rows.bin"))
    assert key(project) != before
    save(rows(1), str(project.folder / "rows.bin"))
    assert key(project) == before


@pytest.mark.parametrize("place", ["models/rows.npy", ".hidden/rows.npy", "../rows.npy", "/far"])
def test_a_file_is_tracked_wherever_it_is(project, tmp_path, place):
    place = str(tmp_path / "rows.npy") if place == "/far" else place
    (file := project.folder / place).parent.mkdir(exist_ok=True)
    np.save(file, rows(1))
    before = settled(loading(project, "ROWS", f"ROWS = np.load({place!r})"))
    np.save(file, rows(2))
    assert key(project) != before


def relink(folder):
    (folder / "latest").unlink()
    (folder / "latest").symlink_to("other")


@pytest.mark.parametrize(
    ("chosen", "change"),
    [
        ("max(glob.glob('runs/*/*.npy'))", lambda at: np.save(at / "runs/one/c.npy", rows(3))),
        ("max(glob.glob('runs/*/*.npy'))", lambda at: shutil.copytree(at / "other", at / "runs/z")),
        ("max(glob.glob('*.npy') + ['other/a.npy'])", lambda at: np.save(at / "z.npy", rows(3))),
        (
            "'best.npy' if os.path.exists('best.npy') else 'other/a.npy'",
            lambda at: np.save(at / "best.npy", rows(3)),
        ),
        (
            "max(glob.glob('runs/one/*'), key=os.path.getmtime)",
            lambda at: np.save(at / "runs/one/a.npy", rows(3)),
        ),
        ("pathlib.Path('latest').resolve() / 'a.npy'", relink),
    ],
)
def test_a_change_to_which_file_would_be_read_is_tracked(project, chosen, change):
    for seed, name in enumerate(["runs/one/a.npy", "runs/one/b.npy", "other/a.npy"]):
        (file := project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(file, rows(seed))
        os.utime(file, (seed, seed))
    (project.folder / "latest").symlink_to("runs/one")
    before = settled(loading(project, f"np.load({chosen})"))
    change(project.folder)
    assert key(project) != before


def test_what_a_function_does_not_read_or_only_writes_reruns_nothing(project):
    before = """
import json, tempfile, importlib.metadata
importlib.metadata.version("numpy")
print("called", file=open("calls.log", "a"), flush=True)
count = pathlib.Path("count.txt")
count.write_text(count.read_text() + "+")
with tempfile.TemporaryDirectory() as folder:
    np.save(f"{folder}/rows.npy", np.load("data/samples.npz")["x"])
    ROWS = np.load(f"{folder}/rows.npy")
"""
    (project.folder / "count.txt").write_text("")
    first = settled(loading(project, "ROWS", before))
    for name in ("notes.txt", "data/more.npy", "calls.log", "count.txt"):
        (project.folder / name).write_text("new")
    os.utime(project.folder / "data/samples.npz")
    assert key(project) == first


def test_a_file_that_a_function_makes_if_it_is_missing_is_tracked(project):
    make = "if not os.path.exists('rows.npy'): np.save('rows.npy', np.eye(12, 16, dtype='f'))"
    before = settled(loading(project, "np.load('rows.npy')", make))
    np.save(project.folder / "rows.npy", rows(1))
    assert key(project) != before


def test_a_file_that_is_replaced_and_put_back_while_it_is_read_is_refused(project):
    swap = """
def swapped():
    print(file=open("asked", "w"), flush=True)
    open("done").read()
    found = np.load("rows.npy")
    print(file=open("asked", "w"), flush=True)
    open("done").read()
    return found
"""
    np.save(project.folder / "rows.npy", rows(1))
    np.save(project.folder / "other.npy", rows(2))
    for name in ("asked", "done"):
        os.mkfifo(project.folder / name)
    steps = ("mv rows.npy kept; mv other.npy rows.npy", "mv kept rows.npy")
    script = "; ".join(f"read line < asked; {step}; echo > done" for step in steps)
    loading(project, "swapped()", swap).stage("probe")
    with subprocess.Popen(["sh", "-c", script], cwd=project.folder) as swapper:
        try:
            with pytest.raises(TrtforgeError, match=r"rows\.npy changed during the run"):
                project.stage("dataset", "net")
        finally:
            swapper.kill()  # If the function never ran, it would wait for ever.
    assert not (project.folder / "models/dataset/net").exists()


def test_an_edit_that_cached_bytecode_would_hide_is_run(project):
    loading(project, "np.eye(12, 16, dtype='f') * 1")
    py_compile.compile(project.folder / "own.py")
    written = (project.folder / "own.py").stat().st_mtime_ns
    loading(project, "np.eye(12, 16, dtype='f') * 2")
    os.utime(project.folder / "own.py", ns=(written, written))
    settled(project)
    sample = next(iter(SampleSet(project.folder / "models/dataset/net/evaluation")))
    assert sample.arrays["x"].max() == 2


def test_a_model_that_loads_its_own_weights_is_exported_again(project):
    import torch

    write_module(
        project,
        """
        import torch
        class Net(torch.nn.Linear):
            shift = None
            def forward(self, x):
                if self.shift is None:
                    self.shift = float(open("shift.txt").read())
                return super().forward(x) + self.shift
        def make():
            net = Net(16, 4)
            net.load_state_dict(torch.load("weights.pt"))
            return net
        """,
    )
    weights = torch.nn.Linear(16, 4).state_dict()
    torch.save(weights, project.folder / "weights.pt")
    (project.folder / "shift.txt").write_text("1")
    before = settled(project.model(source="own:make", inputs={"x": ["batch", 16]}), "export")
    with contextlib.chdir(project.folder):
        assert {"weights.pt", "shift.txt"} <= files_read_by_export("net").keys()
    (project.folder / "shift.txt").write_text("2")
    shifted = key(project, "export-net")
    torch.save(weights | {"bias": weights["bias"] + 1}, project.folder / "weights.pt")
    assert before != shifted != key(project, "export-net") != before


def test_a_metric_is_not_answered_from_work_that_was_kept_for_its_old_file(project):
    def score(truth):
        (project.folder / "truth.txt").write_text(truth)
        shutil.rmtree(project.folder / "models/results", ignore_errors=True)
        for batch in (1, 4):
            settled(project, "validate", "fp32", batch)
        files = project.folder.glob("models/results/validation/net/fp32/*/validation.json")
        return [json.loads(f.read_text())["accuracy"]["metric"] for f in files]

    write_module(project, "def metric(samples):\n    return float(open('truth.txt').read())")
    (project.folder / "truth.txt").write_text("0")
    project.model(metric="own:metric").until("build", "dataset")
    assert (score("1"), score("2")) == ([1, 1], [2, 2])


def test_a_function_that_cannot_be_traced_runs_every_time_unless_its_files_are_listed(
    project, monkeypatch, caplog
):
    refusal = os.strerror(errno.EPERM)
    monkeypatch.setattr(watch, "START", f"print({refusal!r})")
    monkeypatch.setattr("trtforge.core.logs.log.propagate", True)
    np.save(project.folder / "rows.npy", rows(1))
    before = key(loading(project, "np.load('rows.npy')"))
    project.stage("dataset", "net")
    assert f"(ptrace: {refusal}), so this stage runs every time" in caplog.text
    assert key(project) != before
    shutil.rmtree(project.folder / "models/dataset")
    before = settled(project.model(depends_on=["data/samples.npz"]))
    np.save(project.folder / "rows.npy", rows(2))  # Python's own opens are seen even so.
    assert key(project) != before


def test_a_workers_output_is_taken_only_if_its_function_saw_what_is_here(project):
    np.save(project.folder / "rows.npy", rows(1))
    settled(loading(project, "np.load('rows.npy')"))
    demand, output = Demand(Job(PIPELINE["dataset"], Cell("net")), 0), Cell("net").dataset
    with contextlib.chdir(project.folder):
        check_reads(demand, output)
        known = set(map(str, files_to_send(demand)))
        demand.needs_whole_project = True
        more = set(map(str, files_to_send(demand))) - known
        assert more == {"params.yaml", "rows.npy", "data/net.onnx", "data/samples.npz"}
        np.save("rows.npy", rows(2))
        with pytest.raises(TrtforgeError, match=r"rows\.npy, which is not the same on the worker"):
            check_reads(demand, output)
