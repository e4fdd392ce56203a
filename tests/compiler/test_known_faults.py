"""The patterns that TensorRT-RTX gets wrong. With a GPU, these rows are of real engines."""

import re

import pytest
from graphs import convnet, mlp
from known_faults import ACTIVATIONS, FAULTS, GATES, gated, mix_ffn, oblong

from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.precision import known_faults
from trtforge.compiler.precision.sixteen_bit import to_half

# How an engine's schedule describes a matmul that has taken in its bias, and is fused again.
FAULTY_GATE = re.compile(rb"fully_connected=[^\n]* bias=true")


@pytest.mark.parametrize("name", FAULTS)
def test_each_is_respelled_with_no_search(project, name):
    (model, arrays), node = FAULTS[name]
    row = project.give(model, **arrays).run()["fp16", 4]
    assert (row["status"], row["workaround"]) == ("passed", None), row["reason"]
    assert f"""Respelled, to avoid known faults of TensorRT's: "{node}".""" in row["notes"]
    assert row["multiply_add_share"] == {"fp16": 1}
    assert not FAULTY_GATE.search((project.folder / row["engine"]).read_bytes())


@pytest.mark.parametrize("name", GATES)
def test_a_gate_that_is_not_respelled_gets_the_faulty_kernel(project, monkeypatch, name):
    monkeypatch.delitem(known_faults.KNOWN_FAULTS, known_faults.biases_of_gates)
    model, arrays = GATES[name]
    project.give(model, **arrays).until("build")
    (engine,) = project.folder.glob("models/engines/*/fp16/4/model.engine")
    assert FAULTY_GATE.search(engine.read_bytes())


@pytest.mark.parametrize(
    ("activation", "product"),
    [
        *((name, "Mul(h, half)") for name in ACTIVATIONS),
        ("silu", "Mul(a, h)"),
    ],
)
def test_other_feed_forward_layers_are_right_as_they_are(project, activation, product):
    model, arrays = gated("two", activation, product)
    row = project.give(model, **arrays).run()["fp16", 4]
    assert (row["status"], row["workaround"], row["fp32_sums"]) == ("passed", None, False)
    assert not any("Respelled" in note for note in row["notes"])
    assert not FAULTY_GATE.search((project.folder / row["engine"]).read_bytes())


@pytest.mark.parametrize(
    "case", [oblong(), oblong((7,)), oblong(tail="h = Relu(c) joined = Mul(h, a)")]
)
def test_an_oblong_depthwise_convolution_with_a_shortcut_loads_at_any_width(project, case):
    project.give(case[0], **case[1])
    shapes = {"width": {"min": 16, "opt": 64, "max": 128}}
    project.model(source="data/net.onnx", data="data/samples.npz", shapes=shapes)
    row = project.run()["fp16", 4]
    assert (row["status"], row["workaround"]) == ("passed", None), row["reason"]
    assert """Respelled, to avoid known faults of TensorRT's: "joined_node".""" in row["notes"]


@pytest.mark.parametrize(
    "model", [mlp(), convnet(), mix_ffn("y = Relu(biased)")[0], oblong((3, 3))[0]]
)
def test_other_graphs_are_left_alone(model):
    lowered = tidied(to_half(model, "fp16", set()))
    assert known_faults.without_known_faults(lowered) == (lowered, [])


@pytest.mark.gpu
def test_where_it_is_not_known_the_search_finds_a_workaround(project, monkeypatch):
    """`mix_ffn` alone computes rightly, so `benchmarks/workarounds.py` has all of SegFormer."""
    monkeypatch.setattr(known_faults, "KNOWN_FAULTS", {})
    model, arrays = FAULTS["broadcast product"][0]
    row = project.give(model, **arrays).until("package").rows()["fp16", 4]
    assert (row["status"], row["headline"]) == ("passed", "fp16 (with a workaround)"), row["notes"]
    assert row["workaround"].startswith("TensorRT miscomputes the layers")
    assert row["engine"].endswith("rebuilt/model.engine") and row["latency_ms"]["median"] > 0
    done = project.command("trtforge", "verify", "models/package/bundles/net_batch_4")
    assert done.returncode == 0, done.stdout
