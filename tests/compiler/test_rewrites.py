"""Each rewrite keeps the outputs, on other inputs and at another batch size than it saw."""

import itertools

import numpy as np
import pytest
from graphs import graph, ints, normal
from rewriting import rewritten

from trtforge.compiler.graph.session import Session
from trtforge.compiler.rewrites import Rewrite, all_rewrites, rewrite
from trtforge.core.errors import TrtforgeError, UnsupportedError
from trtforge.project.params.load import checked_params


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


def test_gelu_by_tanh_is_within_half_a_thousandth():
    model = graph("(float[batch, 800] x) => (float[batch, 800] y) { y = Gelu(x) }", opset=20)
    feed = {"x": np.linspace(-8, 8, 1600, dtype="f").reshape(2, 800)}
    new = rewritten(model, "tanh", feed)
    assert 1e-4 < np.abs(Session(new)(feed)["y"] - Session(model)(feed)["y"]).max() < 5e-4
    assert rewritten(new, "tanh", feed) is None


@pytest.mark.parametrize(
    ("shortcut", "outputs", "merged"),
    [
        ("b = Conv<strides=[2, 2]>(x, w2)", "", True),
        ("p = MaxPool<kernel_shape=[1, 1], strides=[2, 2]>(x) b = Conv(p, w2, bias)", "", True),
        ("p = GlobalMaxPool(x) b = Conv(p, w2)", "", False),
        ("b = Conv<strides=[2, 2]>(x, w2)", ", float[batch, 4, 4, 3] b", False),
    ],
)
def test_shortcuts(shortcut, outputs, merged):
    model = graph(
        f"""(float[batch, 3, 7, 6] x) => (float[batch, 4, 4, 3] y{outputs}) {{
            inner = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w0) a = Conv(inner, w1, bias)
            {shortcut} y = Add(a, b) }}""",
        w0=normal(5, 3, 3, 3, scale=0.2),
        w1=normal(4, 5, 1, 1),
        w2=normal(4, 3, 1, 1),
        bias=normal(4),
    )
    operators = operators_after("shortcuts", model, x=(3, 7, 6))
    assert operators.count("Conv") == 2 if merged else operators is None


@pytest.mark.parametrize("shape", [(2048,), (5, 2048)])
def test_a_long_sum_is_split_only_where_it_has_few_results(shape):
    dims = ", ".join(map(str, ("batch", *shape[:-1])))
    model = graph(
        f"(float[{dims}, 2048] x) => (float[{dims}, 24] y) {{ y = MatMul(x, w) }}",
        w=normal(2048, 24, scale=0.02),
    )
    assert "ReduceSum" in operators_after("split", model, x=shape)
    assert rewritten(model, "split", {"x": normal(2, *shape)}, growth=10_000) is None


@pytest.mark.parametrize(("channels", "stride", "parts"), [(256, 1, 4), (1024, 2, 8), (128, 1, 0)])
def test_a_deep_convolution_is_split_into_groups(channels, stride, parts):
    model = graph(
        f"""(float[batch, {channels}, 5, 4] x) => (float[batch, 6, h, w] y) {{
            y = Conv<strides=[{stride}, {stride}], pads=[1, 1, 1, 1]>(x, weight, bias) }}""",
        weight=normal(6, channels, 3, 3, scale=0.01),
        bias=normal(6),
    )
    assert (operators_after("split", model, x=(channels, 5, 4)) or []).count("Slice") == parts


def self_attention(projections, call="Attention<scale=0.3>(q, k, v)", inputs=""):
    return graph(
        f"""(float[batch, 5, 16] x{inputs}) => (float[batch, 5, 16] y) {{
            norm = LayerNormalization<epsilon=0.01>(x, gain, shift) {projections}
            heads = {call} tokens = Transpose<perm=[0, 2, 1, 3]>(heads)
            joined = Reshape(tokens, flat) y = Add(joined, norm) }}""",
        opset=23,
        gain=normal(16),
        shift=normal(16, seed=1),
        **{f"w{n}": normal(16, 16, seed=i, scale=0.2) for i, n in enumerate("qkv")},
        **{f"b{n}": normal(16, seed=i + 2) for i, n in enumerate("qkv")},
        w=normal(16, 48, scale=0.2),
        b=normal(48),
        flat=ints(0, 0, 16),
        matrix=ints(-1, 16),
        sequences=ints(-1, 5, 48),
        two=ints(0, 0, 2, 8),
        six=ints(0, 0, 6, 8),
        interleaved=ints(0, 0, 2, 24),
    )


APART = " ".join(
    f"{n}1 = MatMul(norm, w{n}) {n}2 = Add(b{n}, {n}1) {n}3 = Reshape({n}2, two) "
    f"{n} = Transpose<perm=[0, 2, 1, 3]>({n}3)"
    for n in "qkv"
)
TOGETHER = """raw = MatMul(norm, w) all = Add(raw, b) cut = Reshape(all, six)
    turned = Transpose<perm=[0, 2, 1, 3]>(cut) v, q, k = Split<axis=1, num_outputs=3>(turned)"""


FLATTENED = TOGETHER.replace(
    "raw = MatMul(norm, w) all = Add(raw, b)",
    "rows = Reshape(norm, matrix) raw = Gemm(rows, w, b) all = Reshape(raw, sequences)",
)


@pytest.mark.parametrize(
    "projections", [APART, TOGETHER, FLATTENED, APART.replace("Add(bk, k1)", "Reshape(k1, flat)")]
)
@pytest.mark.parametrize("masked", [False, True])
def test_projections_lose_their_biases(projections, masked):
    mask = ("Attention(q, k, v, mask)", ", float[batch, 1, 5, 5] mask") if masked else ()
    shapes = {"x": (5, 16)} | ({"mask": (1, 5, 5)} if masked else {})
    operators = operators_after("projections", self_attention(projections, *mask), **shapes)
    assert "Attention" not in operators
    assert operators.count("Add") == 2 + masked  # The norm's shift, and the residual.


@pytest.mark.parametrize(
    "model",
    [
        self_attention(APART, "Attention<is_causal=1>(q, k, v)"),
        self_attention(APART.replace("Add(bq, q1)", "Tanh(q1)")),
        self_attention(TOGETHER.replace("six", "interleaved").replace("axis=1", "axis=3")),
    ],
    ids=["causal", "not linear", "interleaved"],
)
def test_other_attention_keeps_its_projections(model):
    assert operators_after("projections", model, x=(5, 16)) is None


def test_no_rewrite_reaches_past_an_output_where_two_parts_may_meet():
    model = self_attention(APART)
    model.graph.output.add().name = "k"
    assert rewritten(model, "projections", {"x": normal(2, 5, 16)}) is None


def test_an_input_that_is_not_normalised_takes_its_bias_through_ones():
    model = self_attention(APART.replace("MatMul(norm, wk)", "MatMul(x, wk)"))
    operators = operators_after("projections", model, x=(5, 16))
    assert (operators.count("Pad"), operators.count("Add")) == (1, 2)


def test_constants_are_folded_unless_they_grow_or_draw_numbers():
    def operators(made):
        model = graph(
            f"""(float[batch, 8] x) => (float[batch, 8] y) {{
                {made} top = Slice(table, start, end) y = MatMul(x, top) }}""",
            w=normal(8, 8),
            start=ints(0),
            end=ints(8),
            often=ints(2**17, 1),
        )
        return operators_after("constants", model, x=(8,))

    assert operators("turned = Transpose(w) table = Tanh(turned)") == ["MatMul"]
    assert operators("table = Tile(w, often)") is None
    assert operators("table = RandomNormalLike(w)") is None


@pytest.mark.parametrize(
    ("steps", "outputs"),
    [
        ("y = Mul(c, by_column)", ""),
        ("y = Div(by_channel, c)", ""),
        ("y = Mul(c, c)", ""),
        ("y = Mul(c, by_channel)", ", float[batch, 4, 4, 4] c"),
        ("s = Mul(c, by_channel) y = Add(s, c)", ""),
    ],
)
def test_only_a_private_step_by_channel_is_folded_into_weights(steps, outputs):
    model = graph(
        f"(float[batch, 4, 4, 4] x) => (float[batch, 4, 4, 4] y{outputs}) "
        f"{{ c = Conv(x, w) {steps} }}",
        w=normal(4, 4, 1, 1),
        by_column=normal(4),
        by_channel=normal(4, 1, 1),
    )
    assert operators_after("scales", model, x=(4, 4, 4)) is None


@pytest.mark.parametrize(
    "inside",
    [
        "m = MatMul(t, w) u = Softmax(m)",
        "m = MatMul(t, w) u = MatMul(m, t)",
        "m = LayerNormalization<axis=2>(t, w) u = Relu(m)",
        "u = Relu(t)",
        "m = MatMul(token, w) u = Add(t, m)",
    ],
)
def test_other_work_between_two_turns_keeps_its_layout(inside):
    model = graph(
        f"""(float[batch, 4, 4, 4] x) => (float[batch, 4, 4, 4] y) {{
            t = Transpose<perm=[0, 2, 3, 1]>(x) {inside} y = Transpose<perm=[0, 3, 1, 2]>(u) }}""",
        w=normal(4, 4),
        token=normal(1, 1, 1, 4),
    )
    assert operators_after("pointwise", model, x=(4, 4, 4)) is None


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("groups", "side"), [(4, 5), (1, 15), (1, 30)])
def test_a_gates_image_is_pooled_before_its_mean(groups, side, flat):
    mean = "m = ReduceMean<keepdims=0>(silu, sides) mean = Unsqueeze(m, sides)"
    model = graph(
        f"""(float[batch, 4, {side}, 14] x) => (float[batch, 4, h, w] y) {{
            c = Conv<group={groups}>(x, w) s = Sigmoid(c) silu = Mul(s, c)
            {mean if flat else "mean = GlobalAveragePool(silu)"}
            gate = Sigmoid(mean) y = Mul(gate, silu) }}""",
        w=normal(4, 4 // groups, 3, 3, scale=0.3),
        sides=ints(-1, -2),
    )
    operators = operators_after("gates", model, x=(4, side, 14))
    assert operators[3:5] == ["AveragePool", "ReduceMean" if flat else "GlobalAveragePool"]


@pytest.mark.parametrize(
    ("name", "call", "shape", "weight"),
    [
        ("taps", "Conv", (2, 50), (2, 2, 33)),
        ("taps", "Conv<dilations=[2]>", (2, 90), (2, 2, 40)),
        ("diagonal", "Conv<group=64>", (64, 5, 5), (64, 1, 3, 3)),
        ("diagonal", "Conv<group=2>", (64, 5, 5), (64, 32, 3, 3)),
        ("subpixel", "ConvTranspose<strides=[2, 2]>", (4, 5, 5), (4, 4, 4, 4)),
        ("subpixel", "ConvTranspose<strides=[2, 2], pads=[1, 0, 0, 0]>", (4, 5, 5), (4, 4, 2, 2)),
        ("subpixel", "ConvTranspose<strides=[2, 2], group=2>", (4, 5, 5), (4, 2, 2, 2)),
        ("pairs", "Conv", (16, 5, 7), (16, 16, 3, 3)),
        ("pairs", "Conv", (64, 5, 6), (16, 64, 3, 3)),
        ("vectors", "Conv", (4, 1, 2), (4, 4, 1, 1)),
        ("vectors", "Conv<pads=[1, 1, 1, 1]>", (4, 1, 1), (4, 4, 1, 1)),
    ],
)
def test_a_convolution_of_another_form_is_left_alone(name, call, shape, weight):
    dims = ", ".join(map(str, shape))
    model = graph(
        f"(float[batch, {dims}] x) => (float[] y) {{ y = {call}(x, w) }}", w=normal(*weight)
    )
    assert operators_after(name, model, x=shape) is None


def test_a_rewrite_that_changes_an_output_is_refused(monkeypatch):
    def wrong(op):
        (relu,) = op.nodes("Relu")
        op.replace(relu, op.Abs(*relu.inputs))

    monkeypatch.setitem(all_rewrites(), "gelu", Rewrite(wrong))
    model = graph("(float[batch, 8] x) => (float[batch, 8] y) { y = Relu(x) }")
    with pytest.raises(UnsupportedError, match='"gelu" changes output "y"'):
        rewritten(model, "gelu", {"x": normal(2, 8)})


def test_a_rewrite_that_trips_over_a_graph_costs_only_itself(monkeypatch):
    monkeypatch.setitem(all_rewrites(), "gelu", Rewrite(lambda op: op.nodes("Erf")[0]))
    model = graph("(float[batch, 8] x) => (float[batch, 8] y) { y = Relu(x) }")
    with pytest.raises(UnsupportedError, match='"gelu" does not suit'):
        rewritten(model, "gelu", {"x": normal(2, 8)})


@pytest.mark.parametrize("name", ["gelu", "Mine", "two words"])
def test_a_rewrite_needs_a_name_of_its_own_that_a_recipe_can_spell(name):
    all_rewrites()
    with pytest.raises(ValueError, match="needs a new name"):
        rewrite(name, order=1)(print)


def test_a_misspelled_rewrite_in_the_parameters_gets_the_nearest_name():
    model = {
        "source": "a.onnx",
        "data": "a.npz",
        "recipes": {4: {"rewrites": ["GELU", "atention"]}},
    }
    params = {"models": {"net": model}, "precisions": ["auto"], "batch_sizes": [4]}
    said = 'models.net.recipes.4.rewrites.1: "atention" is not a rewrite. Did you mean "attention"?'
    with pytest.raises(TrtforgeError) as raised:
        checked_params(params, "params.yaml")
    assert [line.strip() for line in str(raised.value).splitlines()[1:]] == [said]
