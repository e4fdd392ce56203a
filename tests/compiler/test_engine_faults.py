"""Faults of TensorRT's own, and what trtforge does about them."""

import contextlib
import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from graphs import convnet, graph, normal

from trtforge.cli.diagnose import diagnose
from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.graph import edit
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision import lower, quantizers
from trtforge.core.tensors import relative_error
from trtforge.evaluate.validate.conformance import node_cases, run_cases

pytestmark = pytest.mark.gpu


def test_an_fp32_engine_is_exact_when_loaded_and_keeps_the_process_to_itself(project):
    project.configure(precisions=["fp32", "tf32"]).give(convnet(), image=normal(20, 3, 8, 8))
    fp32, tf32 = project.run().values()
    assert (fp32["status"], tf32["status"]) == ("passed", "passed")
    script = """import sys, numpy as np, trtforge
for path in sys.argv[1:]:
    print(trtforge.Engine.load(path).run(np.load("data/samples.npz")["image"])["logits"].tolist())"""
    expected = Session(convnet())({"image": normal(20, 3, 8, 8)})["logits"]
    cold = {"XDG_CACHE_HOME": str(project.folder / "no kernels")}
    done = project.command(
        sys.executable, "-u", "-c", script, fp32["engine"], tf32["engine"], **cold
    )
    assert relative_error(np.array(json.loads(done.stdout.splitlines()[0])), expected) < 2e-5
    is_rtx = project.results()["machine"]["runtime"]["name"] == "tensorrt-rtx"
    assert ("a process of its own" in done.stdout) == is_rtx


def test_a_long_int8_product_stays_finite(project):
    model = graph(
        "(float[batch, 32, 768] x) => (float[batch, 32, 256] y) { y = MatMul(x, w) }",
        w=normal(768, 256, scale=0.02),
    )
    row = project.configure(precisions=["int8"]).give(model, x=normal(24, 32, 768)).run()["int8", 4]
    assert (row["status"], row["multiply_add_share"]) == ("passed", {"int8": 1})


def test_int8_sums_that_overflow_fp16_are_failed_blamed_and_found(project, capsys, tmp_path):
    """With fp16 scales, which is how ModelOpt leaves a product, its raw sums are kept in fp16."""

    def all_but_the_wide_product(model):
        others = edit.copy(model)
        quantizers.unquantize(others, lambda node, _: node.name == "wide_node")
        return quantizers.integer_matmuls(others)

    text = """(float[batch, 32, 768] x) => (float[batch, 32, 64] y) {
        squashed = Tanh(x)
        wide = MatMul(squashed, w1)
        other = MatMul(x, w2)
        y = Add(wide, other)
    }"""
    model = graph(text, w1=normal(768, 64, scale=0.02), w2=normal(768, 64, seed=1, scale=0.02))
    project.configure(precisions=["int8"], build={"runtime": "tensorrt-rtx"})
    project.configure(validate={"workaround_seconds": 0}).give(model, x=normal(24, 32, 768))
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(project.folder):
        patch.setattr(lower, "integer_matmuls", all_but_the_wide_product)
        row = project.run()["int8", 4]
        assert (row["status"], row["fault"]) == ("failed", "tensorrt")
        diagnose("net", "int8", tmp_path / "bug")
    printed = capsys.readouterr().out
    assert "parts from emulation in: wide_node\n" in printed
    assert 'keep_16bit: ["wide_node"]' in printed
    assert "MatMul" in [node.op_type for node in onnx.load(tmp_path / "bug/model.onnx").graph.node]


def test_conformance_tells_right_from_wrong():
    """Two are given false answers. ONNX Runtime disputes the first, and cannot run the second."""
    cases = {case.name: case for case in node_cases({"Relu", "RNN", "Trilu"})}
    relu, rnn, upper = (cases[f"test_{name}"] for name in ("relu", "simple_rnn_batchwise", "triu"))
    false = [
        replace(case, name="z", expected={name: a + 1 for name, a in case.expected.items()})
        for case in (relu, rnn)
    ]
    outcomes = run_cases([relu, upper, *false], find_machine().target(), has_gpu=True, jobs=1)
    assert [outcome.verdict for outcome in outcomes] == ["wrong", "right", "disputed", "right"]


def test_an_fp32_model_that_magnifies_errors_passes_with_its_sums_in_parts(project):
    text = """(float[batch, 240, 50] x) => (float[batch, 64, 46] y) {
        sum = Conv(x, w) angle = Mul(sum, gain) y = Cos(angle) }"""
    model = graph(text, w=normal(64, 240, 5, scale=1200**-0.5), gain=np.float32(30))
    row = project.configure(precisions=["fp32"]).give(model, x=normal(20, 240, 50)).run()["fp32", 4]
    assert (row["status"], row["validated_on"]) == ("passed", "engine"), row["reason"]
    assert any("taken in parts" in note for note in row["notes"])
