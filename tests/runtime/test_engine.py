"""`trtforge.Engine` on real engines."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from graphs import graph, mlp, normal
from onnx import helper
from projects import Project

from trtforge import Engine, TrtforgeError
from trtforge.compiler.build.engine import build
from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.core.config.budgets import limits_for
from trtforge.core.records.hardware import BuildSettings
from trtforge.core.tensors import relative_error
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.runner import Buffer, Runner

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("mlp"), precisions=["tf32"])
    row = project.give(mlp(), x=normal(30, 16)).run()["tf32", 4]
    return project.folder / row["engine"], row


def is_close(actual, expected):
    return relative_error(actual, expected) <= limits_for("tf32").relative_error


def runner_for(model, folder, **shapes):
    target = find_machine().target()
    bounds = {name: (shape,) * 3 for name, shape in shapes.items()}
    serialized = build(files.save(model, folder), bounds, BuildSettings(target=target))
    return Runner(Plan(serialized, target.runtime))


def test_a_row_is_validated_on_the_engine_and_timed(built):
    row = built[1]
    assert (row["status"], row["validated_on"]) == ("passed", "engine")
    assert 0 < row["latency_ms"]["min"] <= row["latency_ms"]["median"] <= row["latency_ms"]["max"]
    assert row["end_to_end_ms"]["median"] > 0
    assert row["device_memory_bytes"] > 0
    load = row["load_test"]
    assert (load["runs"] >= 3000, load["streams"], load["differing"]) == (True, 3, 0)
    assert not [note for note in row["notes"] if "CUDA graph" in note]


def test_each_layer_is_timed(built):
    timing = json.loads((built[0].parents[4] / "results/timing/net/tf32/4/timing.json").read_text())
    assert "products" in {layer["kind"] for layer in timing["layers"]}
    assert timing["card"]["multiprocessors"] > 0
    assert all(layer["ms"] > 0 for layer in timing["layers"])


def test_any_number_of_rows_from_any_thread(built):
    feeds = [normal(rows, 16) for rows in (1, 4, 4, 4, 3, 9, 4)]
    with Engine.load(built[0]) as engine, ThreadPoolExecutor(3) as pool:
        for x, result in zip(feeds, pool.map(engine.run, feeds), strict=True):
            assert is_close(result["y"], Session(mlp())({"x": x})["y"])
        with pytest.raises(TrtforgeError, match="cannot hold"):
            engine.run(np.full((4, 16), 0.1))
    with pytest.raises(TrtforgeError, match="closed"):
        engine.run(feeds[0])


def test_device_tensors_in_and_out(built):
    import torch

    engine = Engine.load(built[0].parent)
    for rows in (4, 4, 1, 7, 12, 4):
        x = normal(rows, 16)
        y = torch.from_dlpack(engine.run({"x": torch.from_numpy(x).cuda()})["y"])
        assert y.is_cuda
        np.testing.assert_allclose(y.cpu().numpy(), engine.run(x)["y"], atol=1e-6)
    with pytest.raises(TrtforgeError, match="contiguous"):
        engine.run(torch.zeros(16, 4).cuda().T)


def test_the_first_call_and_one_on_device_tensors_are_graph_launches(built):
    import torch

    for x in (np.ones((4, 16), "f"), torch.ones(4, 16).cuda()):
        engine = Engine.load(built[0])
        engine.run(x)
        assert engine._contexts.program.exposed.launcher.uses_graph


def test_an_engine_for_another_gpu_is_refused(built, tmp_path):
    folder = shutil.copytree(built[0].parent, tmp_path / "copy")
    manifest = json.loads((folder / "manifest.json").read_text())
    other = {"name": "Tesla K80", "compute_capability": "3.7", "memory_mib": 1, "driver": ""}
    manifest["settings"]["target"]["gpu"] = other
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(TrtforgeError, match="built for Tesla K80"):
        Engine.load(folder)


def test_one_dynamic_engine_with_the_batch_on_the_second_axis(project):
    import torch

    text = "(float[steps, batch, 16] x) => (float[steps, batch, 8] y) { y = MatMul(x, w) }"
    project.configure(precisions=["tf32", "fp32"], batch_sizes=[2, 5], build={"profile": "dynamic"})
    project.model(shapes={"steps": [1, 3, 6]}).give(
        graph(text, w=normal(16, 8)), x=normal(3, 30, 16)
    )
    rows = list(project.run().values())
    assert [row["status"] for row in rows] == ["passed"] * 4
    assert rows[0]["engine"] == rows[2]["engine"]
    engine = Engine.load(project.folder / rows[0]["engine"])
    for shape in [(1, 1, 16), (6, 11, 16), (2, 3, 16), (2, 3, 16), (2, 3, 16), (6, 5, 16)]:
        x = normal(*shape)
        assert is_close(engine.run(x)["y"], x @ normal(16, 8))
        on_device = torch.from_dlpack(engine.run(torch.from_numpy(x).cuda())["y"])
        assert is_close(on_device.cpu().numpy(), x @ normal(16, 8))


@pytest.mark.parametrize("name", ["int64", "int32", "bool", "uint8", "int8", "float16", "bfloat16"])
def test_each_type_crosses_in_both_directions(name, tmp_path):
    dtype = np.dtype(name)
    text = f"""({name}[3, 5] a, float[3, 5] b) => (float[3, 5] c, {name}[3, 5] d) {{
        c = Cast<to=1>(a)
        d = Cast<to={helper.np_dtype_to_tensor_dtype(dtype)}>(b)
    }}"""
    values = (np.arange(15).reshape(3, 5) * 7 % 11).astype(dtype)
    runner = runner_for(graph(text), tmp_path, a=(3, 5), b=(3, 5))
    result = runner.run({"a": values, "b": values[::-1]}, poison=0xFF)
    assert result["d"].dtype == dtype
    assert result["c"].tolist() == values.astype("f").tolist()
    assert result["d"].tolist() == values[::-1].tolist()


@pytest.mark.parametrize("name", ["float8e4m3fn", "int4"])
def test_narrow_inputs_are_laid_out_as_tensorrt_reads_them(name, tmp_path):
    dtype = {"int4": ml_dtypes.int4, "float8e4m3fn": ml_dtypes.float8_e4m3fn}[name]
    text = f"({name}[4, 16] x) => (float[4, 16] y) {{ y = DequantizeLinear(x, scale) }}"
    values = np.arange(64).reshape(4, 16) * 7 % 15 - 7
    runner = runner_for(graph(text, 21, scale=np.float32(0.5)), tmp_path, x=(4, 16))
    assert runner.run({"x": values.astype(dtype)})["y"].tolist() == (values / 2).tolist()


def test_the_kernels_of_a_new_size_are_kept_for_the_next_process(tmp_path, monkeypatch):
    text = """(float[1, 16, 32, width] x) => (float[1, 16, 32, width] y) {
        wide = Conv<pads=[1, 1, 1, 1]>(x, w) gate = Sigmoid(wide) active = Mul(wide, gate)
        y = Conv<pads=[1, 1, 1, 1]>(active, w) }"""
    target, file = (
        find_machine().target(),
        files.save(graph(text, w=normal(16, 16, 3, 3)), tmp_path),
    )
    bounds = {"x": tuple((1, 16, 32, width) for width in (8, 64, 256))}
    serialized = build(file, bounds, BuildSettings(target=target))
    runner, kept = Runner(Plan(serialized, target.runtime, cache_name=str(tmp_path))), []
    monkeypatch.setattr("trtforge.runtime.tensorrt.plan.COMPILING_S", 0)
    monkeypatch.setattr("trtforge.core.cache.write", lambda kind, *_: kept.append(kind))
    runner.run({"x": normal(1, 16, 32, 100)})
    assert ("kernels" in kept) == (target.runtime.name == "tensorrt-rtx")


def test_an_output_whose_shape_depends_on_the_data(tmp_path):
    model = graph("(float[4] x) => (int64[1, n] y) { y = NonZero(x) }")
    if find_machine().runtime.name == "tensorrt-rtx":
        with pytest.raises(TrtforgeError, match="the size of its output depends on the data"):
            runner_for(model, tmp_path, x=(4,))
        return
    runner = runner_for(model, tmp_path, x=(4,))
    for x in ([0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]):
        assert runner.run({"x": np.array(x, "f")})["y"].tolist() == [np.flatnonzero(x).tolist()]


def test_an_output_can_be_allocated_as_the_engine_runs(tmp_path):
    runner = runner_for(mlp(), tmp_path, x=(4, 16))
    runner.bind({"x": (4, 16)})
    runner.outputs["y"] = Buffer(np.dtype("f"))
    runner.context.set_tensor_address("y", 0)
    runner.allocate_late("y")
    for seed in range(3):
        feed = {"x": normal(4, 16, seed=seed)}
        assert is_close(runner.run(feed)["y"], Session(mlp())(feed)["y"])


def test_poison_shows_in_an_output_that_is_not_written(built):
    runner = Engine.load(built[0])._contexts.program.exposed
    runner.run({"x": normal(4, 16)})
    elsewhere = type(runner.outputs["y"].device)(1024)
    runner.context.set_tensor_address("y", elsewhere.address)
    runner.launcher.forget_graphs()
    assert np.isnan(runner.run({"x": normal(4, 16)}, poison=0xFF)["y"]).all()
