"""A model with `call`, from `params.yaml` to `trtforge.apply`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_programs as tiny
import torch
from projects import Project

import trtforge
from trtforge import TrtforgeError
from trtforge.core.logs import log
from trtforge.core.records.call import CallSettings
from trtforge.core.records.library import LibrarySpeed
from trtforge.evaluate.benchmark.statistics import summarize
from trtforge.evaluate.calls.records import CallTiming
from trtforge.evaluate.validate.verdict import Validation
from trtforge.ingest.calls.program import UserProgram
from trtforge.project.api.folder import write_project
from trtforge.project.params.load import load_params
from trtforge.project.steps import call_modules
from trtforge.serve.calls.modules import State, weight_checksums

BUNDLE = "models/package/bundles/net_batch_1"
FUNCTIONS = {"source": "make", "call": "read", "data": "pictures"}
APP = """import tiny_programs
from tiny_programs import pictures, read

def make():
    return tiny_programs.Reader({seed})
"""


def with_call(folder, seed=0):
    project = Project(folder, batch_sizes=[1], package={"allow_emulated": True})
    (project.folder / f"app{seed}.py").write_text(APP.format(seed=seed))
    return project.model(**{key: f"app{seed}:{name}" for key, name in FUNCTIONS.items()})


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return with_call(tmp_path_factory.mktemp("call") / "my project").until("package")


def applied(example, model, **options):
    return trtforge.apply(example.folder / BUNDLE, model, **{"device": "cpu"} | options)


def test_each_module_is_an_engine_and_the_whole_is_judged(example):
    row = example.rows()["fp16", 1]
    assert (row["status"], row["recommended"]) == ("passed", True)
    assert {each["module"]: each["precision"] for each in row["modules"]} == {
        "finder.locate": "fp16",
        "heads.kind": "fp16",
    }
    assert 0 < row["accuracy"]["outputs"]["result.logits"]["relative_error"] < 1e-2
    assert "| finder.locate | 8 |" in (example.folder / "reports/report.md").read_text()


def test_the_report_sets_the_time_of_the_call_beside_that_of_pytorch(example, tmp_path):
    project = Project(tmp_path)
    shutil.copytree(example.folder, tmp_path, dirs_exist_ok=True)
    eager = LibrarySpeed(batch=1, precision="fp32", items_per_second=100, eager_ms=10)
    timing = CallTiming(latency_ms=summarize([4, 4]), samples_per_second=250, eager=eager)
    timing.save(tmp_path / "models/results/timing/net/fp16/1")
    project.stage("report")
    text = (tmp_path / "reports/report.md").read_text()
    assert "Eager PyTorch takes 10.0 ms in fp32" in text
    assert "The whole call gets through 250 items a second." in text


def test_optimize_stores_a_model_items_and_a_call_that_are_in_memory(tmp_path, monkeypatch):
    model, items, gain = tiny.Reader(), tiny.pictures(), 3
    given = {"call": lambda _, batch: [gain * count for _, count in batch]}
    write_project(
        tmp_path, model, iter(items), given | {"precisions": ["fp16"], "batch_sizes": [1]}
    )
    monkeypatch.chdir(tmp_path)
    # The export of a .pt2 file sets this for its process, which in the tests is this one.
    monkeypatch.delenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", raising=False)
    own = load_params(tmp_path / "params.yaml").models["model"]
    user = UserProgram(CallSettings(source=own.source, call=own.call, data=own.data))
    assert list(user.results(user.model, 3)) == [3 * count for _, count in items]
    assert weight_checksums(user.model) == weight_checksums(model)


def test_the_applied_program_gives_the_results_and_leaves_the_model_alone(example):
    model = tiny.Reader()
    fast, item = applied(example, model), (torch.randn(3, 16, 16), 3)  # No item had 3 crops.
    with torch.no_grad():
        (ours,), (theirs,) = tiny.read(fast, [item]), tiny.read(model, [item])
    np.testing.assert_allclose(ours["logits"], theirs["logits"], atol=1e-5)
    assert fast.heads["kind"].forward.runs == {"heads-kind"}
    assert "forward" not in vars(model.heads["kind"])
    assert model.finder.training
    fast.finder.half()
    assert model.finder.conv.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": torch.ones(1, 3, 24, 16), "gain": 2.0}, r"takes \[1, 3, 16, 16\]"),
        ({"image": torch.ones(1, 3, 16, 16), "gain": 3.0}, "is 3.0, and was always 2.0"),
        ({"image": torch.ones(1, 3, 16, 16), "gain": 2.0, "squash": False}, "squash=False"),
    ],
)
def test_a_call_that_was_not_recorded_is_refused_or_runs_in_pytorch(example, arguments, message):
    model = tiny.Reader()
    with pytest.raises(TrtforgeError, match=f"finder.locate.*{message}"):
        applied(example, model).finder.locate(**arguments)
    found = applied(example, model, fallback=True).finder.locate(**arguments)
    assert torch.equal(found.scores, model.finder.locate(**arguments).scores)


def test_other_weights_or_attributes_are_refused(example):
    with pytest.raises(TrtforgeError, match=r'other weights.*"heads\.kind\.0"'):
        applied(example, tiny.Reader(seed=1))
    crops, head = torch.ones(2, 3, 8, 8), applied(example, tiny.Reader()).heads["kind"]
    head(crops)
    head[0].stride = (2, 2)
    with pytest.raises(TrtforgeError, match="other buffers, attributes or hooks"):
        head(crops)
    head[0].stride = (1, 1)
    head(crops)
    head[0]._scales = {"adapter": 0.5}
    with pytest.raises(TrtforgeError, match=r'hooks in "0\._scales"'):
        head(crops)
    del head[0]._scales
    head[1].forward = lambda x: -x.flatten(1)
    with pytest.raises(TrtforgeError, match=r'hooks in "1"'):
        head(crops)
    head[2].bias.data.add_(1)  # PyTorch does not count such a write.
    with pytest.raises(TrtforgeError, match="other weights"):
        head(crops)


@pytest.mark.parametrize("fallback", [False, True])
def test_edited_code_never_gets_the_old_engines_outputs(example, monkeypatch, fallback):
    crops, head = torch.randn(2, 3, 8, 8), applied(example, tiny.Reader(), fallback=fallback).heads
    monkeypatch.setattr(torch.nn.Flatten, "forward", lambda self, x: -x.flatten(1))
    monkeypatch.setattr(log, "warning", (said := []).append)
    expected = tiny.Reader().heads["kind"](crops)
    for _ in range(4 if fallback else 2):
        assert torch.equal(head["kind"](crops), expected)
    assert "ran in PyTorch" in said[0]
    if not fallback:
        with pytest.raises(TrtforgeError, match="other outputs than its engine"):
            head["kind"](crops)


def test_only_an_engines_first_call_also_runs_in_pytorch(example, monkeypatch):
    head, calls = applied(example, tiny.Reader()).heads["kind"], []
    monkeypatch.setattr(torch.nn.Flatten, "forward", lambda _, x: calls.append(1) or x.flatten(1))
    for count in (2, 2, 3):
        head(torch.randn(count, 3, 8, 8))
    assert len(calls) == 1


def test_a_write_to_a_modules_numpy_array_is_a_change():
    module = torch.nn.Linear(2, 2)
    module.gains = np.ones(2)
    state = State(module)
    assert not state.has_changed()
    module.gains[0] = 2
    assert state.has_changed()


def test_a_call_that_needs_gradients_is_refused_or_runs_in_pytorch(example):
    crops = torch.ones(2, 3, 8, 8, requires_grad=True)
    with pytest.raises(TrtforgeError, match="requires gradients"):
        applied(example, tiny.Reader()).heads["kind"](crops)
    assert applied(example, tiny.Reader(), fallback=True).heads["kind"](crops).requires_grad


def test_the_bundle_is_not_taken_for_one_engine(example):
    with pytest.raises(TrtforgeError, match=r"trtforge\.apply"):
        trtforge.Engine.load(example.folder / BUNDLE, device="cpu")


@pytest.fixture(scope="module")
def retrained(example, tmp_path_factory):
    """A copy with other weights in one module, and the modules whose engines were built again."""

    def built_at():
        engines = (folder / "models/modules/net/models/engines").glob("*/*/*/model.engine")
        return {file.parts[-4]: file.stat().st_mtime_ns for file in engines}

    folder = shutil.copytree(example.folder, tmp_path_factory.mktemp("call") / "copy")
    before = built_at()
    project = with_call(folder, seed=1).until("prepare")
    return project, [name for name, time in built_at().items() if time != before[name]]


def test_new_weights_in_one_module_rebuild_only_that_module(retrained):
    assert retrained[1] == ["heads-kind"]


def test_a_fault_in_one_module_fails_the_cell_and_names_it(example, retrained):
    project, engine = retrained[0], "models/prepared/net/fp16/heads-kind"
    shutil.copytree(example.folder / engine, project.folder / engine, dirs_exist_ok=True)
    row = project.until("report", "validate").rows()["fp16", 1]
    assert (row["status"], row["engine"]) == ("failed", None)
    assert 'fails for the module "heads.kind".' in row["reason"]


def test_a_module_that_fails_in_fp16_gets_another_precision_and_no_looser_limits(
    example, tmp_path, monkeypatch
):
    def run_pipeline(folder, *_, **__):
        params = load_params(folder / "params.yaml")
        tried.append((*params.models, *params.precisions))
        if params.precisions == ["fp16"]:
            file = folder / "models/results/validation/heads-kind/fp16/1"
            failed = {"status": "failed", "fault": "precision", "reason": "It overflows."}
            Validation.load(file).model_copy(update=failed).save(file)
            return
        assert params.validation.tolerances[params.precisions[0]].relative_error == 1e-2
        content, inner = (folder / "params.yaml").read_text(), Project(folder)
        (folder / "params.yaml").write_text(content)
        inner.until("support", "support").until("validate", "lower")

    project, tried = with_call(shutil.copytree(example.folder, tmp_path / "copy")), []
    monkeypatch.setattr(call_modules, "run_pipeline", run_pipeline)
    row = project.until("report", "prepare").rows()["fp16", 1]
    assert tried[1] == ("heads-kind", "bf16")
    other = tried[-1][1]  # It is tf32 if bf16 misses the limits of fp16.
    assert row["status"] == "passed"
    assert {each["module"]: each["precision"] for each in row["modules"]} == {
        "finder.locate": "fp16",
        "heads.kind": other,
    }
    assert f"In heads.kind: It is in {other}, since at fp16: It overflows." in row["notes"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "data/net.onnx"}, "`call` needs a model in PyTorch"),
        ({"shapes": {"n": 3}}, "`shapes` does not apply to a model with `call`"),
        ({"accuracy": {"min_cosine": 0.9}}, "`accuracy.min_cosine` does not apply"),
    ],
)
def test_a_key_that_a_call_has_no_use_for_is_refused(tmp_path, keys, message):
    with pytest.raises(TrtforgeError, match=message):
        with_call(tmp_path).model(**keys).stage("probe")


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("call"), validate={"runs_under_load": 20})
    functions = {"source": "half_on_gpu", "call": "denoise", "data": "noisy_rows"}
    project.configure(batch_sizes=[2])
    return project.model(**{k: f"tiny_programs:{v}" for k, v in functions.items()}).until("package")


@pytest.fixture(scope="module")
def denoisers(on_gpu):
    """The model on engines, which have run at two sizes, and as it was."""
    model = tiny.half_on_gpu()
    fast = trtforge.apply(on_gpu.folder / "models/package/bundles/net_batch_2", model)
    with torch.inference_mode():
        tiny.denoise(fast, [torch.ones(2, 16), torch.ones(3, 16)])
    return fast, model.requires_grad_(False)


def assert_denoises(model, found, *arguments):
    for ours, theirs in zip(found, model(*arguments), strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=0)  # And the type and the device.


@pytest.mark.gpu
def test_a_program_runs_on_engines_with_its_tensors_on_the_gpu(on_gpu):
    row = on_gpu.rows()["fp16", 2]
    assert (row["status"], row["validated_on"]) == ("passed", "engine")
    assert [each["module"] for each in row["modules"]] == ["model", "model"]
    assert row["latency_ms"]["median"] > 0
    assert on_gpu.results()["models"]["net"]["library"]["speeds"][0]["eager_ms"] > 0


@pytest.mark.gpu
def test_engines_keep_the_order_of_each_stream_and_the_host_does_not_wait(denoisers):
    (fast, model), calls = denoisers, []
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()]
    for sleep in (0, 500_000_000):  # The first round loads kernels and allocates, which waits.
        torch.cuda.synchronize()
        for number, stream in enumerate(streams * 2):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(0 if number else sleep)  # The first input is ready last.
                rows = torch.randn(16, 2 + number // 3, device="cuda").half().T
                calls.append((fast(rows, 1, quiet=True), rows.clone(), 1, True))
                rows.zero_()
    assert not streams[0].query()
    torch.cuda.synchronize()
    for call in calls:
        assert_denoises(model, *call)


@pytest.mark.gpu
def test_threads_get_their_own_results_at_any_size_and_on_the_devices_of_the_original(denoisers):
    fast, model = denoisers
    given = [torch.randn(2 + number % 4, 16).half().pin_memory() for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for rows, found in zip(given, pool.map(fast, given, [2] * 40), strict=True):
            assert_denoises(model, found, rows, 2)
