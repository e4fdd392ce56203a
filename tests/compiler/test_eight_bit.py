"""Which operands int8 and fp8 quantise, and with what scales."""

import numpy as np
import pytest
from graphs import graph, mlp, normal
from onnx import numpy_helper

from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision import operands
from trtforge.compiler.precision.eight_bit import with_eight_bits
from trtforge.compiler.precision.lower import open_lowering
from trtforge.compiler.precision.ranges import entropy_ranges, peaks, shared_across_concats
from trtforge.core.records.dataset import CalibrationInfo
from trtforge.core.samples import SampleSet
from trtforge.core.tensors import relative_error
from trtforge.project import Cell

BLOCKS = """(float[2, 32, 8, 8] x) => (float[2, 32, 1, 1] y) {
    a = Conv(x, w)  gate = Sigmoid(a)  silu = Mul(a, gate)  b = Conv(silu, w)
    shortcut = Conv(x, w)  first = Add(b, shortcut)  active = Relu(first)
    c = Conv(active, w)  second = Add(active, c)  y = GlobalAveragePool(second) }"""
IMAGE, SQUARE = (2, 32, 8, 8), (32, 32)


def scales(model):
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    pairs = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return {node.input[0]: weights[node.input[1]] for node in pairs}


def one_layer(node, data, weight):
    shape = ", ".join(map(str, data))
    model = graph(f"(float[{shape}] x) => (float[] y) {{ {node} }}", w=normal(*weight))
    return model, {"x": normal(*data)}


@pytest.mark.parametrize(
    ("node", "data", "weight", "precisions", "channels"),
    [
        ("y = Conv(x, w)", IMAGE, (48, 32, 3, 3), "int8 fp8", 48),
        ("y = Conv(x, w)", IMAGE, (48, 32, 7, 7), "int8", 48),
        ("y = Conv(x, w)", IMAGE, (16, 32, 1, 1), "int8", 16),
        ("y = Conv(x, w)", (2, 3, 8, 8), (8, 3, 3, 3), "int8", 8),
        ("t = Relu(x)  y = Conv(t, w)", (2, 3, 8, 8), (8, 3, 3, 3), "", 0),
        ("y = Conv<group=32>(x, w)", IMAGE, (32, 1, 3, 3), "int8", 32),
        ("y = Conv<group=32>(x, w)", IMAGE, (32, 1, 1, 1), "", 0),
        ("y = ConvTranspose(x, w)", IMAGE, (32, 48, 2, 2), "int8", 48),
        ("y = MatMul(x, w)", SQUARE, (32, 48), "int8 fp8", 48),
        ("y = Gemm<transB=1>(x, w)", SQUARE, (48, 32), "int8 fp8", 48),
        ("y = MatMul(w, x)", SQUARE, (48, 32), "int8 fp8", 1),
        ("t = Transpose(w)  y = MatMul(x, t)", SQUARE, (48, 32), "int8 fp8", 1),
        ("y = MatMul(x, w)", SQUARE, (32, 15), "", 0),
        ("t = Add(x, w)  y = MatMul(x, t)", SQUARE, SQUARE, "", 0),
    ],
)
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_layer_is_quantised_where_it_gains(node, data, weight, precisions, channels, precision):
    model, feed = one_layer(node, data, weight)
    ranges = peaks(model, [feed])
    chosen = operands.of_faster_layers(model, ranges, precision)
    assert len(chosen) == (2 if precision in precisions else 0)
    if chosen:
        quantized = with_eight_bits(model, precision, chosen, ranges)
        assert sorted(scale.size for scale in scales(quantized).values()) == [1, channels]
        assert 0 < relative_error(Session(quantized)(feed)["y"], Session(model)(feed)["y"]) < 0.05


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_residual_add_has_a_pair_on_its_shortcut_alone(precision):
    model = graph(BLOCKS, w=normal(32, 32, 1, 1))
    ranges = peaks(model, [{"x": normal(*IMAGE)}])
    layers = operands.of_faster_layers(model, ranges, precision)
    between = operands.between_convolutions(model, ranges, precision, layers)
    pooled = {("y_node", "second")} if precision == "int8" else set()
    shortcuts = {("first_node", "shortcut"), ("second_node", "active")}
    assert {(each.node, each.tensor) for each in between} == shortcuts | pooled


def test_the_inputs_of_a_concat_share_its_range():
    model = graph("(float[2] a, float[2] b) => (float[4] y) { y = Concat<axis=0>(a, b) }")
    assert shared_across_concats(model, {"a": 1, "y": 3}) == {"a": 3, "y": 3}
    assert shared_across_concats(model, {"a": 1, "y": np.inf})["a"] == 1


def test_fp8_does_not_clip_a_value_beyond_the_calibrated_range():
    model, feed = one_layer("y = MatMul(x, w)", SQUARE, SQUARE)
    ranges = peaks(model, [{"x": feed["x"] / 10}])
    quantized = with_eight_bits(model, "fp8", operands.of_plain_layers(model, ranges), ranges)
    assert relative_error(Session(quantized)(feed)["y"], Session(model)(feed)["y"]) < 0.05


@pytest.mark.parametrize(
    ("values", "least", "most"),
    [
        (np.append(normal(10**5), 40), 3.5, 10),
        (np.linspace(-1, 1, 10**5), 0.99, 1),
        (np.arange(10**5) % 4, 3, 3),
        (normal(50), np.abs(normal(50)).max(), np.inf),
    ],
    ids=["an outlier", "uniform", "a few levels", "a few values"],
)
def test_entropy_clips_only_rare_large_values(values, least, most):
    model, feeds = graph("(float[n] x) => (float[n] y) { y = Neg(x) }"), [{"x": values}]
    found = entropy_ranges(model, feeds, peaks(model, feeds))
    assert least <= found["x"] == found["y"] <= most


def test_scales_from_some_samples_know_nothing_of_the_others(project, tmp_path, monkeypatch):
    """Repair is judged on the samples that it leaves out."""
    project.configure(precisions=["fp8"]).give(mlp(), x=normal(40, 16)).until("support")
    monkeypatch.chdir(project.folder)
    cell = Cell("net", "fp8", 4)
    whole = open_lowering(cell.settings("lower"), cell.prepared, cell.calibration, cell.support)
    smallest = min(whole.calibration, key=lambda sample: np.abs(sample.arrays["x"]).max())
    part = whole.calibrated_by("max", SampleSet(tmp_path / "part").write([smallest]))
    CalibrationInfo.load(cell.calibration).save(tmp_path / "part")
    ratio = np.abs(smallest.arrays["x"]).max() / whole.peaks["x"]
    assert ratio < 1
    assert scales(part.quantized[0])["x"] == pytest.approx(scales(whole.quantized[0])["x"] * ratio)
