"""A large bias on attention's keys is dropped only where Softmax ignores it."""

import pytest
from graphs import graph, normal

from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.key_biases import without_key_biases
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.tensors import relative_error

FEED = {"x": normal(1, 8, 8)}


def attention(turn):
    text = f"""(float[1, 8, 8] x) => (float[1, 8, 8] y) {{
        p = MatMul(x, w)  k = Add(b, p)  t = {turn}(k)  s = MatMul(x, t)  a = Softmax(s)
        y = MatMul(a, x) }}"""
    return normalized(graph(text, w=normal(8, 8, scale=0.3), b=normal(8, scale=400)))[0]


def test_without_it_16_bits_keep_the_differences_between_scores():
    model = attention("Transpose<perm=[0, 2, 1]>")
    plain, dropped = without_key_biases(model, FEED)
    before, after = (
        relative_error(emulator(to_half(each, "fp16", ()))(FEED)["y"], Session(model)(FEED)["y"])
        for each in (model, plain)
    )
    assert dropped == ["k_node"]
    assert after < 2e-3 < 1e-2 < before


@pytest.mark.parametrize("turn", ["Identity", "Relu"])
def test_a_bias_that_differs_between_keys_stays(turn):
    assert without_key_biases(model := attention(turn), FEED) == (model, [])
