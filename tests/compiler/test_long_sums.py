"""Long sums in parts, for an fp32 model that magnifies what tensor cores lose."""

import numpy as np
import pytest
from graphs import graph, normal

from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision.long_sums import with_short_sums

# The node, a sample's shape, and the weight's.
LAYERS = {
    "product": ("MatMul(x, w)", (5, 1200), (1200, 6)),
    "prime": ("MatMul(x, w)", (1201,), (1201, 6)),
    "sound": ("Conv<pads=[4, 4], dilations=[2]>(x, w, b)", (240, 9), (6, 240, 5)),
    "image": ("Conv<strides=[2, 2]>(x, w)", (144, 7, 9), (6, 144, 3, 3)),
}


def layer(name, gain):
    """The cosine of a large angle magnifies its argument's error, by about `gain`."""
    node, sample, weight = LAYERS[name]
    text = f"""(float[batch, {", ".join(map(str, sample))}] x) => (float[] y) {{
        sum = {node} angle = Mul(sum, gain) y = Cos(angle) }}"""
    weights = {"w": normal(*weight, scale=1200**-0.5), "b": normal(6), "gain": np.float32(gain)}
    return tidied(graph(text, **weights)), sample


def longest_sum(model):
    sizes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    (node,) = (each for each in model.graph.node if each.op_type in ("Conv", "MatMul"))
    dims = sizes[node.input[1]]
    return np.prod(dims[1:]) if node.op_type == "Conv" else dims[-2]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("gain", "most"), [(20, 128), (120, 32), (500, 4)])
def test_parts_are_as_short_as_the_model_needs_and_keep_its_outputs(name, gain, most):
    model, sample = layer(name, gain)
    short = with_short_sums(model, {"x": normal(8, *sample)}, ["y"])
    kernel = np.prod(LAYERS[name][2][2:])  # A part has at least one whole kernel.
    assert longest_sum(short) <= max(most, kernel)
    assert name == "prime" or longest_sum(short) > most // 4
    feed = {"x": normal(3, *sample, seed=1)}
    expected = Session(model)(feed)["y"]
    np.testing.assert_allclose(Session(short)(feed)["y"], expected, atol=1e-5 * gain, strict=True)


@pytest.mark.parametrize("length", [1, 7, 96])
def test_a_product_of_activations_is_parted_at_any_length(length):
    text = """(float[batch, 4, n] x, float[batch, n, 5] v) => (float[batch, 4, 5] y) {
        sum = MatMul(x, v) angle = Mul(sum, gain) y = Cos(angle) }"""
    model = tidied(graph(text, gain=np.float32(50)))
    short = with_short_sums(model, {"x": normal(2, 4, 96), "v": normal(2, 96, 5, seed=1)}, ["y"])
    assert [node.op_type for node in short.graph.node].count("MatMul") == 8
    feed = {"x": normal(3, 4, length, seed=2), "v": normal(3, length, 5, seed=3)}
    np.testing.assert_allclose(Session(short)(feed)["y"], Session(model)(feed)["y"], atol=2e-3)


def test_sums_after_the_magnifying_step_stay_whole():
    text = """(float[batch, 1200] x) => (float[batch, 3] y) {
        sum = MatMul(x, w) angle = Mul(sum, gain) wave = Cos(angle) y = MatMul(wave, last) }"""
    weights = {"w": normal(1200, 200, scale=1200**-0.5), "last": normal(200, 3)}
    model = tidied(graph(text, gain=np.float32(500), **weights))
    short = with_short_sums(model, {"x": normal(8, 1200)}, ["y"])
    sizes = {tensor.name: tuple(tensor.dims) for tensor in short.graph.initializer}
    products = [sizes[node.input[1]] for node in short.graph.node if node.op_type == "MatMul"]
    assert products == [(300, 4, 200), (200, 3)]


def test_a_model_that_magnifies_nothing_and_a_kept_node_are_left_alone():
    (calm, sample), (touchy, _) = layer("sound", 1), layer("sound", 500)
    feed = {"x": normal(2, *sample)}
    assert with_short_sums(calm, feed, ["y"]) is None
    assert with_short_sums(touchy, feed, ["y"], [touchy.graph.node[0].name]) is None
