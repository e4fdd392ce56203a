"""What the engine package does before, or without, a GPU."""

import json
import os
import signal

import pytest
from graphs import mlp, normal
from projects import command

from trtforge import Engine, TrtforgeError
from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.graph import files
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.widen import widened
from trtforge.core import cache
from trtforge.core.errors import UnsupportedError, explained
from trtforge.core.isolation import CrashError, isolated
from trtforge.core.records.hardware import BuildSettings, Gpu, Target
from trtforge.evaluate.gpu_work import on_gpu
from trtforge.evaluate.validate.conformance import disputed_by, node_cases, run_cases
from trtforge.project.imports import imported_files
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt import library

H100 = Gpu(name="H100", compute_capability="9.0", memory_mib=1, driver="CUDA 13.0")


@pytest.fixture
def folder(project):
    return (
        project.folder / project.give(mlp(), x=normal(20, 16)).run()["fp16", 4]["engine"]
    ).parent


def test_an_engine_is_checked_before_it_is_loaded(folder):
    file, manifest = folder / "manifest.json", json.loads((folder / "manifest.json").read_text())
    manifest["settings"]["target"]["runtime"]["version"] = "0.9"
    file.write_text(json.dumps(manifest))
    with pytest.raises(
        TrtforgeError, match=r"built with TensorRT-RTX 0\.9.*\n.*tensorrt-rtx==0\.9"
    ):
        Engine.load(folder / "model.engine")
    content = bytearray((folder / "model.engine").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "model.engine").write_bytes(content)
    with pytest.raises(TrtforgeError, match="does not match its checksum"):
        Engine.load(folder)
    file.write_text(json.dumps(manifest | {"schema": 5}))
    with pytest.raises(TrtforgeError, match="Upgrade trtforge"):
        Engine.load(folder)
    file.unlink()
    with pytest.raises(TrtforgeError, match=r"manifest\.json beside it"):
        Engine.load(folder / "model.engine")


def test_the_manifest_says_what_went_in(folder):
    manifest = Manifest.load(folder)
    assert {"model.onnx", "weights.bin"} <= set(manifest.input_sha256)
    assert manifest.shapes == {"x": ((4, 16),) * 3}
    manifest.settings.target.gpu = H100
    with pytest.raises(TrtforgeError, match="built for H100"):
        manifest.check_gpu(H100.model_copy(update={"compute_capability": "8.6"}))


def test_an_engine_for_turing_builds_and_is_another_engine(tmp_path):
    file, using = files.save(mlp(dtype="float16"), tmp_path), library.installed("tensorrt-rtx")
    for turing in (False, True):
        settings = BuildSettings(target=Target(runtime=using, turing=turing))
        build_safely(file, {"x": ((4, 16),) * 3}, settings, True, tmp_path / f"{turing}")
    assert (tmp_path / "False").read_bytes() != (tmp_path / "True").read_bytes()


def fail(marks, times):
    with marks.open("a") as file:
        file.write("x")
    if len(marks.read_text()) <= times:
        os.abort()
    return "ran"


def test_a_fault_that_passes_is_no_result(tmp_path):
    assert on_gpu(find_machine().target(), fail, tmp_path / "marks", 1) == "ran"


def test_a_fault_that_repeats_is_a_result_only_on_a_gpu_that_works(tmp_path):
    machine = find_machine()
    with pytest.raises(TrtforgeError) as raised:
        on_gpu(machine.target(), fail, tmp_path / "marks", 2)
    assert isinstance(raised.value, UnsupportedError) == bool(machine.gpu)


def test_a_crash_is_told_from_a_kill():
    with pytest.raises(CrashError, match=r"The builder crashed \(SIGABRT\)"):
        isolated("The builder", os.abort)
    with pytest.raises(TrtforgeError, match="memory runs out") as raised:
        isolated("The builder", signal.raise_signal, signal.SIGKILL)
    assert not isinstance(raised.value, CrashError)


@pytest.mark.parametrize(
    "fault",
    [RuntimeError("std::bad_alloc"), OSError(28, "No space left on device"), FileNotFoundError()],
)
def test_a_passing_fault_is_never_a_cells_result(fault):
    with pytest.raises(TrtforgeError) as raised, explained("It failed.", "", UnsupportedError):
        raise fault
    assert not isinstance(raised.value, UnsupportedError)


def test_a_damaged_cache_entry_counts_as_absent():
    content = bytes(range(256)) * 1000
    cache.write("kernels", "key", content)
    assert cache.read("kernels", "key") == content
    for file in cache.folder().rglob("*.val"):
        file.write_bytes(file.read_bytes()[:-1])
    assert cache.read("kernels", "key") is None


class Crashing(dict):
    def __len__(self):
        os.abort()

    def __reduce__(self):
        return Crashing, ()


def test_conformance_goes_on_after_a_crash():
    det, relu = node_cases({"Det"})[0], node_cases({"Relu"})[0]
    crashing = type(det)(**vars(det) | {"name": "crash", "feed": Crashing()})
    outcomes = run_cases([crashing, det, relu], find_machine().target(), has_gpu=False, jobs=1)
    assert [outcome.verdict for outcome in outcomes] == [
        "will not build",
        "will not build",
        "builds",
    ]
    assert "crashed (SIGABRT)" in outcomes[0].detail
    assert "no such operator" in outcomes[1].detail


def test_a_16_bit_test_that_onnx_runtime_cannot_run_disputes_only_the_exact_answer():
    (case,) = (c for c in node_cases({"Attention"}) if c.name.endswith("causal_padded_kv_bf16"))
    exact = Session(widened(normalized(case.model)[0]))(case.feed)["Y"]
    kind = case.expected["Y"].dtype
    assert "reference implementation" in disputed_by(case, {"Y": exact.astype(kind)})
    assert disputed_by(case, {"Y": (1.03 * exact).astype(kind)}) is None


def test_conformance_can_be_limited_to_one_model(project):
    done = project.give(mlp()).command(
        "trtforge", "conformance", "--model", "data/net.onnx", "--json"
    )
    assert {test["operator"] for test in json.loads(done.stdout)["tests"]} == {
        "Add",
        "MatMul",
        "Relu",
    }


def test_doctor_says_what_builds():
    done = command("trtforge", "doctor")
    assert done.returncode == 0, done.stdout
    assert ["fp16", "builds", "builds"] in [line.split() for line in done.stdout.splitlines()]
    assert "text, timm, torch\nMissing: none" in done.stdout


def test_a_stages_code_is_its_own_package_and_not_those_installed_beside_it(tmp_path):
    for name, text in {"ours/a": "import theirs, ours.b", "ours/b": "", "theirs": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text(text)
    assert [file.stem for file in imported_files("ours.a", tmp_path, installed=True)] == ["a", "b"]
    assert [file.stem for file in imported_files("ours.a", tmp_path)] == ["a", "b", "theirs"]


def test_a_cache_that_cannot_be_used_costs_only_time(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.write("kernels", "key", b"content")
    (cache.folder() / "store/cache.db").write_text("no database" * 100)
    assert cache.read("kernels", "key") is None
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/nowhere")
    with cache.turn("kernels", "key"):
        cache.write("kernels", "key", b"content")
        assert cache.read("kernels", "key") is None
