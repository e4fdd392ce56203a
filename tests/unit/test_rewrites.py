"""Each rewrite keeps the outputs, on other inputs and at another batch size than it saw."""

import itertools

import numpy as np
import pytest
from graphs import graph, ints, normal

from trtforge.errors import UnsupportedError
from trtforge.graph.session import Session
from trtforge.rewrites import apply
from trtforge.rewrites.apply import rewritten


def f32(value):
    return np.array(value, "f")


def operators_after(name, model, **shapes):
    def feed(batch):
        return {key: normal(batch, *shape, seed=len(key)) for key, shape in shapes.items()}

    new = rewritten(model, name, feed(2))
    if new is None:
        return None
    for batch in (1, 3):
        expected, actual = Session(model)(feed(batch)), Session(new)(feed(batch))
        for output in expected:
            np.testing.assert_allclose(actual[output], expected[output], atol=2e-5, strict=True)
    return [node.op_type for node in new.graph.node]


@pytest.mark.parametrize(
    ("tail", "fused"),
    [
        ("t = Mul(x, p) y = Mul(t, half)", True),
        ("h = Mul(x, half) y = Mul(h, p)", True),
        ("t = Mul(half, p) y = Mul(x, t)", True),
        ("t = Mul(x, p) y = Mul(t, root)", False),
        ("t = Mul(e, p) y = Mul(t, half)", False),
    ],
)
def test_gelu(tail, fused):
    model = graph(
        f"""(float[batch, 8] x) => (float[batch, 8] y) {{
            d = Div(x, root) e = Erf(d) p = Add(e, one) {tail} }}""",
        root=f32(2**0.5),
        one=f32(1),
        half=f32(0.5),
    )
    assert operators_after("gelu", model, x=(8,)) == (["Gelu"] if fused else None)


@pytest.mark.parametrize(("axis", "expected"), [(-1, ["LayerNormalization"]), (1, None)])
def test_layernorm(axis, expected):
    model = graph(
        """(float[batch, 8, 8] x) => (float[batch, 8, 8] y) {
            mean = ReduceMean(x, axis) centred = Sub(x, mean) square = Pow(centred, two)
            variance = ReduceMean(square, axis) safe = Add(variance, epsilon) root = Sqrt(safe)
            unit = Div(centred, root) scaled = Mul(unit, gain) y = Add(scaled, shift) }""",
        axis=ints(axis),
        two=f32(2),
        epsilon=f32(0.1),
        gain=normal(8),
        shift=normal(8, seed=1),
    )
    assert operators_after("layernorm", model, x=(8, 8)) == expected


@pytest.mark.parametrize("mask", [None, (1, 1, 5), (1, 5, 5), (2, 5, 5)])
def test_attention(mask):
    declared = f", float[batch, {str(mask)[1:-1]}] mask" if mask else ""
    masking = "Add(scaled, mask)" if mask else "Identity(scaled)"
    model = graph(
        f"""(float[batch, 2, 5, 8] q, float[batch, 2, 5, 8] kk, float[batch, 2, 5, 8] vvv{declared})
            => (float[batch, 2, 5, 8] y) {{
            kt = Transpose<perm=[0, 1, 3, 2]>(kk) raw = MatMul(q, kt) scaled = Div(raw, root)
            {f"masked = {masking}" if mask else ""}
            p = Softmax<axis=-1>({"masked" if mask else "scaled"}) y = MatMul(p, vvv) }}""",
        root=f32(3),
    )
    shapes = dict.fromkeys(("q", "kk", "vvv"), (2, 5, 8)) | ({"mask": mask} if mask else {})
    operators = operators_after("attention", model, **shapes)
    assert "Attention" in operators
    assert "Softmax" not in operators


@pytest.mark.parametrize("index", [0, -1])
def test_work_on_unused_tokens_is_dropped_but_not_work_that_mixes_them(index):
    model = graph(
        """(float[batch, 6, 8] x) => (float[batch, 8] y) {
            mixed = Softmax<axis=1>(x) placed = Add(mixed, position) hidden = MatMul(placed, w)
            sum = Add(hidden, x) norm = LayerNormalization(sum, gain)
            y = Gather<axis=1>(norm, index) }""",
        position=normal(6, 8),
        w=normal(8, 8),
        gain=normal(8),
        index=np.int64(index),
    )
    operators = operators_after("tokens", model, x=(6, 8))
    assert operators.index("Softmax") < operators.index("Gather") < operators.index("MatMul")


def convolution(kernel, stride, pads, channels=3):
    return graph(
        f"""(float[batch, {channels}, 16, 12] x) => (float[batch, 4, h, w] y) {{
            y = Conv<strides=[{stride}, {stride}], pads={list(pads)}>(x, weight, bias) }}""",
        weight=normal(4, channels, kernel, kernel, scale=0.1),
        bias=normal(4),
    )


def test_the_stem_folds_at_every_kernel_and_padding():
    folded = 0
    for kernel, before, after in itertools.product((2, 3, 4, 7), (0, 1, 3), (0, 1, 3)):
        model = convolution(kernel, 2, (before, before, after, after))
        operators = operators_after("stem", model, x=(3, 16, 12))
        assert operators in (None, ["SpaceToDepth", "Conv"])
        folded += bool(operators)
    assert folded >= 30


def test_patches_and_channels():
    patches, shape = convolution(4, 4, [0] * 4), (3, 16, 12)
    assert "Conv" not in operators_after("patches", patches, x=shape)
    assert operators_after("patches", convolution(4, 4, [1] * 4), x=shape) is None
    assert operators_after("channels", patches, x=shape) == ["Pad", "Conv"]
    assert operators_after("channels", convolution(3, 1, [0] * 4, 8), x=(8, 16, 12)) is None


def test_a_rewrite_that_changes_an_output_is_refused(monkeypatch):
    def wrong(draft):
        draft.add("Abs", "x")
        draft.replace(draft.nodes("Relu")[0])

    monkeypatch.setitem(apply.REWRITES, "gelu", wrong)
    model = graph("(float[batch, 8] x) => (float[batch, 8] y) { y = Relu(x) }")
    with pytest.raises(UnsupportedError, match='"gelu" changes output "y"'):
        rewritten(model, "gelu", {"x": normal(2, 8)})
