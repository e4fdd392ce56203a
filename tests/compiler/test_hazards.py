"""What 16 bits and TF32 would spoil stays exact at the first attempt, with no repair."""

import numpy as np
import pytest
from graphs import graph, ints, normal

from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision import exact_products
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.ranges import peaks
from trtforge.compiler.precision.settings import LowerSettings
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.batching import Input, Interface, Output
from trtforge.core.samples import Sample, SampleSet
from trtforge.core.tensors import relative_error

F = np.float32
UNIT = np.random.default_rng(0).random((16, 8), F)
WAVES = "s = Sin(angle)  c = Cos(angle)  h = Concat<axis=-1>(s, c)"
RATES = np.geomspace(1, 1e-2, 16, dtype="f")
COLUMNS = F([2000, 0, 50, 0, 1e4, 0, 0, 0])
SPREADS = F([3, 1e3, 10, 1, 5, 1, 1e3, 1])
LEVELS = np.linspace(200, 900, 16, dtype="f")[:, None]
# Each turns x into h, which has the width given.
HAZARDS = {
    "an outer product by Einsum": (
        f"""t = Gather<axis=1>(x, zero)  steps = Mul(t, k)
        angle = Einsum<equation="i,j->ij">(steps, w)  {WAVES}""",
        {"zero": np.int64(0), "k": F(1000), "w": RATES}, UNIT, 32,
    ),
    "Fourier features by MatMul": (
        f"p = MatMul(x, w)  angle = Mul(p, k)  {WAVES}",
        {"k": F(2 * np.pi), "w": normal(8, 16, scale=20)}, UNIT, 32,
    ),
    "a Gemm with a phase": (
        f"angle = Gemm<transB=1, alpha=30.0>(x, w, b)  {WAVES}",
        {"w": normal(16, 8, scale=4), "b": normal(16)}, UNIT, 32,
    ),
    "frequencies from an exponential": (
        f"e = Mul(n, decay)  w = Exp(e)  angle = Mul(x, w)  {WAVES}",
        {"n": np.arange(8, dtype="f"), "decay": F(0.93)}, UNIT, 16,
    ),
    "a phase that accumulates": (
        f"f = Mul(x, k)  angle = CumSum(f, one)  {WAVES}",
        {"k": F(170.3), "one": np.int64(1)}, UNIT, 16,
    ),
    "a mean that is subtracted": (
        "d = Sub(x, mean)  h = Div(d, k)", {"mean": F(100.3), "k": F(0.3)}, UNIT + 100, 8,
    ),
    "a scale and then a shift": (
        "d = Mul(x, k)  h = Add(d, shift)", {"shift": F(-990), "k": F(3.3)}, UNIT + 300, 8,
    ),
    "a few columns of a table": (
        "d = Sub(x, mean)  h = Div(d, k)",
        {"mean": COLUMNS, "k": SPREADS}, COLUMNS + SPREADS * normal(16, 8), 8,
    ),
    "each sample's own level": (
        "mean = ReduceMean(x, last)  h = Sub(x, mean)", {"last": ints(-1)}, LEVELS + UNIT, 8,
    ),
    "a batch norm": (
        "h = BatchNormalization(x, one, zero, mean, one)",
        {"one": np.ones(8, F), "zero": np.zeros(8, F), "mean": np.full(8, 300.5, F)}, UNIT + 300, 8,
    ),
    "a layer norm": (
        "h = LayerNormalization(x, one)", {"one": np.ones(8, F)}, LEVELS + UNIT, 8,
    ),
    "the difference of two columns": (
        "a, b = Split<axis=1, num_outputs=2>(x)  h = Sub(a, b)", {}, 10 * LEVELS + UNIT, 4,
    ),
    "the time of day": ("h = Mod<fmod=1>(x, k)", {"k": F(24)}, 9000 * UNIT, 8),
}  # fmt: skip


def network(head, weights, width):
    text = f"""(float[batch, 8] x) => (float[batch, 8] y) {{
        {head}  first = MatMul(h, w1)  bent = Tanh(first)  y = MatMul(bent, w2) }}"""
    layers = {"w1": normal(width, 32, scale=0.2), "w2": normal(32, 8, scale=0.2)}
    return normalized(graph(text, **weights, **layers))[0]


def lowered(model, x, folder, precision="fp16", **settings):
    port = Input(dtype="float32", batch_axis=0, min_shape=(1, 8), shape=(1, 8), max_shape=(1, 8))
    interface = Interface(inputs={"x": port}, outputs={"y": Output(batch_axis=0)})
    samples = SampleSet(folder).write(Sample({"x": row[None]}) for row in x[::2])
    settings = LowerSettings(precision=precision, **settings)
    return Lowering(model, interface, samples, settings, {}).lower()


@pytest.mark.parametrize("case", HAZARDS)
def test_it_is_kept_exact_and_the_layers_after_it_are_lowered(case, tmp_path):
    head, weights, x, width = HAZARDS[case]
    model, feed = network(head, weights, width), {"x": x}
    expected, found = Session(model)(feed)["y"], lowered(model, x, tmp_path)
    assert relative_error(emulator(to_half(model, "fp16", ()))(feed)["y"], expected) > 0.01
    assert relative_error(emulator(found.model, found.tf32)(feed)["y"], expected) < 0.003
    assert found.tf32
    assert [found.shares.products[name] for name in ("first_node", "y_node")] == ["fp16"] * 2
    assert "too few digits" in found.notes[-1]


@pytest.mark.parametrize(("widest", "is_kept"), [(np.pi, False), (2 * np.pi, True)])
def test_an_angle_of_one_turn_is_wide(widest, is_kept, tmp_path):
    model = network(f"angle = Mul(x, k)  {WAVES}", {"k": F(widest)}, 16)
    notes = lowered(model, UNIT, tmp_path).notes
    assert any("too few digits" in note for note in notes) == is_kept


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_an_ordinary_normalisation_of_pixels_is_lowered(precision, tmp_path):
    model = network("d = Sub(x, mean)  h = Div(d, k)", {"mean": F(0.485), "k": F(0.229)}, 8)
    assert lowered(model, UNIT, tmp_path, precision).notes == []


@pytest.mark.parametrize(
    "turn", ["MatMul(points, w)", 'Einsum<equation="bhwc,cd->bhwd">(points, w)']
)
def test_coordinates_keep_their_digits_through_a_transform(turn, tmp_path):
    head = f"""points = Reshape(x, pairs)  grid = {turn}  size = Shape<end=1>(x)
        shape = Concat<axis=0>(size, ones)  images = Expand(image, shape)
        sampled = GridSample(images, grid)  h = Flatten(sampled)"""
    weights = {"pairs": ints(-1, 1, 4, 2), "ones": ints(1, 1, 1), "w": normal(2, 2, scale=0.3)}
    model = network(head, weights | {"image": normal(1, 1, 2, 4096)}, 4)
    found, feed = lowered(model, UNIT, tmp_path), {"x": UNIT}
    assert relative_error(emulator(found.model, True)(feed)["y"], Session(model)(feed)["y"]) < 0.003


def test_a_short_matmul_that_the_user_keeps_has_every_digit_and_counts_as_fp32(tmp_path):
    found = lowered(network("h = Relu(x)", {}, 8), UNIT, tmp_path, keep_fp32=["first_node"])
    assert found.shares.multiply_adds == {"fp32": 0.5, "fp16": 0.5}


@pytest.mark.parametrize(
    ("node", "first", "second"),
    [
        ("MatMul(a, b)", (2, 5, 3), (3, 4)),
        ("MatMul(a, b)", (2, 1, 5, 3), (6, 3, 4)),
        ("MatMul(a, b)", (3,), (2, 3, 4)),
        ("MatMul(a, b)", (2, 5, 3), (3,)),
        ("Gemm<transA=1, beta=2.0>(a, b, b)", (3, 3), (3, 4)),
        ('Einsum<equation="bnc,dc->bdn">(a, b)', (2, 5, 3), (4, 3)),
        ('Einsum<equation="...i,j->...ij">(a, b)', (2, 5, 3), (4,)),
        ('Einsum<equation="kj,ik">(a, b)', (3, 4), (5, 3)),
    ],
)
def test_a_matmul_that_is_written_out_gives_the_same(node, first, second):
    feed, shapes = {"a": normal(*first), "b": normal(*second, seed=1)}, {"a": first, "b": second}
    model = graph(f"(float{list(first)} a, float{list(second)} b) => (float[] y) {{ y = {node} }}")
    assert exact_products.is_short(model.graph.node[0], shapes)
    written = exact_products.with_exact_products(model, ["y_node"], shapes)[0]
    assert exact_products.PRODUCTS.isdisjoint(each.op_type for each in written.graph.node)
    assert relative_error(emulator(written, True)(feed)["y"], Session(model)(feed)["y"]) < 1e-6


def test_a_missing_value_hides_no_peak():
    model, x = graph("(float[64] x) => (float[64] y) { y = Neg(x) }"), np.full(64, np.nan, F)
    x[21] = -7e4
    assert peaks(model, [{"x": np.ones(64, F)}, {"x": x}]) == {"x": 7e4, "y": 7e4}
