"""`trtforge.optimize`."""

import asyncio
import json
import logging
import shutil
import sys

import numpy as np
import onnx
import pytest
from graphs import mlp, normal
from projects import QUICK, command, stages_run

import trtforge
from trtforge import TrtforgeError
from trtforge.core.stored import sha256

SCRIPT = f"""import torch, trtforge
print("started")
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 4)
    def forward(self, features):
        return self.layer(features).tanh()
torch.manual_seed(0)
net, x = Net(), torch.randn(24, 16)
data = torch.utils.data.TensorDataset(x, net(x).argmax(1))
loader = torch.utils.data.DataLoader(data, batch_size=5)
result = trtforge.optimize(net, loader, precisions=["fp32"], batch_sizes=[3], benchmark={QUICK})
print(result.rows[0]["status"], result.rows[0]["accuracy"]["top1"]["actual"], net.training)
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "net.onnx")
    np.savez("inputs.npz", x=normal(20, 16))
    return tmp_path


@pytest.fixture
def ran(caplog, monkeypatch):
    """The stages that have run since it was last called."""
    monkeypatch.setattr(logging.getLogger("trtforge"), "propagate", True)
    caplog.set_level(logging.INFO, "trtforge")

    def since():
        found = {name.split("@")[0] for name in stages_run(caplog.text)}
        caplog.clear()
        return found

    return since


def test_a_second_call_reuses_the_first_ones_work(here, ran):
    options = {"precisions": ["fp16"], "benchmark": QUICK, "package": {"allow_emulated": True}}
    result = trtforge.optimize("net.onnx", "inputs.npz", batch_sizes=[1, 8], out="build", **options)
    assert result.rows == json.loads((here / "build/reports/results.json").read_text())["results"]
    assert [(row["batch"], row["status"]) for row in result.rows] == [(1, "passed"), (8, "passed")]
    assert (result.bundle(8) / "model.engine").exists()
    assert result.report.exists()
    assert not [*here.rglob(".git"), *here.rglob(".dvc"), *here.rglob("dvc.*")]
    assert "build" in ran()

    async def in_a_notebook():
        return trtforge.optimize(here / "net.onnx", "inputs.npz", batch_sizes=(1, 8), **options)

    assert (asyncio.run(in_a_notebook()).rows, ran()) == (result.rows, set())
    trtforge.optimize("net.onnx", {"x": normal(24, 16)}, batch_sizes=[1, 8], **options)
    assert {"dataset", "validate"} <= (again := ran())
    assert again.isdisjoint({"export", "check"})


def test_a_result_stays_its_own_after_a_call_for_another_model(here):
    def files(result):
        engine = result.folder / result.rows[0]["engine"]
        bundled = (result.bundle(1) / "model.engine").read_bytes()
        assert sha256(bundled) == sha256(engine) == result.rows[0]["engine_sha256"]
        return bundled, result.report.read_bytes()

    def samples():
        with pytest.raises(TrtforgeError, match="another run is at work"):
            trtforge.optimize("other.onnx", "inputs.npz", **options)
        yield from normal(20, 16)

    options = {"precisions": ["fp32"], "benchmark": QUICK, "package": {"allow_emulated": True}}
    onnx.save(mlp(seed=1), "other.onnx")
    first = trtforge.optimize("net.onnx", samples(), **options)
    before = files(first)
    second = trtforge.optimize("other.onnx", "inputs.npz", **options)
    assert files(first) == before
    assert set(files(second)).isdisjoint(before)
    shutil.rmtree(first.folder)
    for ask in (lambda: first.bundle(1), lambda: first.report):
        with pytest.raises(TrtforgeError, match="have been deleted"):
            ask()
    assert files(second)


def test_a_module_and_a_loader_from_a_script_with_no_main_guard(tmp_path):
    def call(script):
        (tmp_path / "script.py").write_text(script)
        printed = command(sys.executable, "script.py", cwd=tmp_path).stdout
        assert printed.count("started") == 1
        assert printed.endswith("passed 100.0 True\n"), printed
        return stages_run(printed)

    assert "export@model" in call(SCRIPT)
    assert call(SCRIPT) == set()
    assert "export@model" in call(SCRIPT.replace("tanh", "sin"))


def test_a_cell_that_fails_is_a_row_and_gives_no_bundle(here):
    def fine_digits(samples):
        values = [sample["outputs"]["y"].item(0) for sample in samples]
        return sum(float(np.float16(value)) != value for value in values)

    samples = (row for row in normal(20, 16))
    result = trtforge.optimize(
        "net.onnx",
        samples,
        precisions=["fp16"],
        metric=fine_digits,
        lower={"repair": False},
        benchmark=QUICK,
        quiet=True,
    )
    assert [row["status"] for row in result.rows] == ["failed"]
    with pytest.raises(TrtforgeError, match=r"(?s)the gate is closed.*drops by 20, from 20"):
        result.bundle(1)
    assert result.problems[0] == 'Model "model" has no engine to ship at batch size 1.'


def test_an_error_of_a_stage_arrives_with_its_data_whatever_else_is_printed(here):
    def metric(samples):
        print("error: the gate is closed.")
        raise ValueError("no such column")

    with pytest.raises(TrtforgeError) as raised:
        trtforge.optimize("net.onnx", "inputs.npz", precisions=["fp32"], metric=metric, jobs=1)
    assert raised.value.summary.startswith('model "model": ')
    assert raised.value.cause == "ValueError: no such column"


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        ("nett.onnx", "inputs.npz", {}, 'Did you mean "net.onnx"'),
        ("net.onnx", normal(20, 15), {}, r'input "x" is float32 \[batch, 16\]'),
        ("net.onnx", iter(()), {}, "gave nothing"),
        ("net.onnx", 3, {}, "`data` is int"),
        ("net.onnx", "inputs.npz", {"shape": {}}, 'Did you mean "shapes"'),
        ("net.onnx", "inputs.npz", {"precisions": ["pf16"]}, '"pf16" is not a precision'),
        ("net.onnx", "inputs.npz", {"jobs": -1}, "`jobs` is -1"),
        ("net.onnx", "inputs.npz", {"out": "net.onnx"}, "is a file"),
    ],
)
def test_a_mistake_is_an_error_of_ours(here, model, data, options, message):
    with pytest.raises(TrtforgeError, match=message):
        trtforge.optimize(model, data, **options)


def test_a_folder_of_the_users_is_not_overwritten(here):
    (here / "params.yaml").write_text("mine")
    with pytest.raises(TrtforgeError, match="which optimize did not write"):
        trtforge.optimize("net.onnx", "inputs.npz", out=".")
    assert (here / "params.yaml").read_text() == "mine"
