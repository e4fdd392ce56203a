"""Each expansion gives what ONNX Runtime gives for the untouched graph, on seeded inputs."""

import numpy as np
import onnx
import pytest
from graphs import graph, ints, normal
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.graph import files
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.split import known_refusals
from trtforge.compiler.graph.walk import declared_inputs, nodes
from trtforge.core.records.hardware import BuildSettings
from trtforge.core.tensors import relative_error

F = np.float32
TOKENS = "(float[b, 6, 16] x) => (float[b, 6, 16] y)"
MASKED = "(float[b, 6, 16] x, int32[b, 6] mask) => (float[b, 6, 16] y)"
ROWS = "(float[b, 16] x) => (float[b, 16] y)"
IMAGE = "(float[b, 4, 9, 9] x) => (float[b, c, h, w] y)"
GAIN, BIAS, SQUARE = 1 + normal(16, scale=0.1), normal(16, seed=1), normal(16, 16, scale=0.25)
QKV = {"w": normal(16, 48, scale=0.25), "b": normal(48)}


def fused(text, opset=17, **weights):
    model = graph(text.replace("ms.", "com.microsoft."), opset, **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def scatter(reduction):
    body = f"""(float[b, 5, 4] x, int64[b, 7, 4] at, float[b, 7, 4] new) => (float[b, 5, 4] y) {{
        y = ScatterElements<axis=1, reduction="{reduction}">(x, at, new) }}"""
    return graph(body)


CASES = {
    **{
        name: (fused(TOKENS + f"{{ y = ms.{name}(x{bias}) }}", b=BIAS), name)
        for name, bias in {
            "Gelu": "",
            "BiasGelu": ", b",
            "FastGelu": ", b",
            "QuickGelu": "",
        }.items()
    },
    "skip norm and its sum": (
        fused(
            TOKENS + '{ n, "", "", s = ms.SkipLayerNormalization(x, x, g, b, b)  y = Mul(n, s) }',
            g=GAIN,
            b=BIAS,
        ),
        "SkipLayerNormalization",
    ),
    "skip rms norm": (
        fused(TOKENS + "{ y = ms.SkipSimplifiedLayerNormalization(x, x, g, b) }", g=GAIN, b=BIAS),
        "SkipSimplifiedLayerNormalization",
    ),
    "norms that ONNX did not have yet": (
        graph(
            TOKENS + "{ n = LayerNormalization(x, g, b)  y = SimplifiedLayerNormalization(n, g) }",
            12,
            g=GAIN,
            b=BIAS,
        ),
        "SimplifiedLayerNormalization",
    ),
    "attention with a mask": (
        fused(MASKED + "{ y = ms.Attention<num_heads=4>(x, w, b, mask) }", **QKV),
        "Attention",
    ),
    "causal attention": (
        fused(TOKENS + "{ y = ms.Attention<num_heads=2, unidirectional=1>(x, w, b) }", **QKV),
        "Attention",
    ),
    "attention without projections": (
        fused(MASKED + "{ y = ms.MultiHeadAttention<num_heads=4>(x, x, x, b, mask) }", b=QKV["b"]),
        "MultiHeadAttention",
    ),
    "embeddings, whose lengths mask attention": (
        fused(
            """(int32[b, 6] ids, int32[b, 6] mask) => (float[b, 6, 16] y) {
            x, lengths = ms.EmbedLayerNormalization(ids, ids, words, places, kinds, g, s, mask)
            y = ms.Attention<num_heads=4>(x, w, b, lengths) }""",
            **{name: normal(8, 16, seed=n) for n, name in enumerate(["words", "places", "kinds"])},
            g=GAIN,
            s=BIAS,
            **QKV,
        ),
        "EmbedLayerNormalization",
    ),
    "transposed product": (
        fused(
            """(float[b, 6, 16] x) => (float[b, 6, 6] y) {
            y = ms.FusedMatMul<transB=1, alpha=0.5>(x, x) }"""
        ),
        "FusedMatMul",
    ),
    "fused convolution": (
        fused(
            IMAGE + '{ y = ms.FusedConv<activation="LeakyRelu", activation_params=[0.2]>(x, w) }',
            w=normal(4, 4, 3, 3),
        ),
        "FusedConv",
    ),
    "4-bit weights": (
        fused(
            ROWS + "{ y = ms.MatMulNBits<K=16, N=16, bits=4, block_size=16>(x, w, s) }",
            w=np.random.default_rng(0).integers(256, size=(16, 1, 8), dtype="u1"),
            s=GAIN,
        ),
        "MatMulNBits",
    ),
    **{
        f"scatter by {how}": (scatter(how), "ScatterElements")
        for how in ("add", "mul", "max", "min")
    },
    "scatter of rows": (
        graph(
            """(float[5, 4] x, int64[7, 1] at, float[7, 4] new) => (float[5, 4] y) {
            y = ScatterND<reduction="add">(x, at, new) }"""
        ),
        "ScatterND",
    ),
    "uneven chunks of a list, edited": (
        graph(
            """(float[b, 16] x) => (float[b, n] y) {
            chunks = SplitToSequence<axis=1>(x, five)
            last = SequenceAt(chunks, back)
            fewer = SequenceErase(chunks, one)
            more = SequenceInsert(fewer, last, one)
            y = ConcatFromSequence<axis=1>(more) }""",
            five=np.int64(5),
            back=np.int64(-1),
            one=np.int64(1),
        ),
        "SplitToSequence",
    ),
    "rows chosen by a mask go through a layer": (
        graph(
            TOKENS
            + """{ top = ReduceMax<keepdims=0>(x, last)  high = Greater(top, t)
            found = NonZero(high)  at = Transpose(found)  rows = GatherND(x, at)
            mixed = MatMul(rows, w)  new = Tanh(mixed)  y = ScatterND(x, at, new) }""",
            last=ints(-1),
            t=F(1.7),
            w=SQUARE,
        ),
        "NonZero",
    ),
    "the least 4,000, among infinities": (
        graph(
            """(float[b, 5000] x) => (float[b, 4000] y, int64[b, 4000] at) {
            low = Less(x, zero)  z = Where(low, x, inf)  y, at = TopK<largest=0>(z, k) }""",
            zero=F(0),
            inf=F(np.inf),
            k=ints(4000),
        ),
        None,
    ),
    **{
        f"{pool} in ceil mode {extra}": (
            graph(IMAGE + f"{{ y = {pool}<kernel_shape=[2, 2], ceil_mode=1, {extra}>(x) }}"),
            None,
        )
        for pool in ("MaxPool", "AveragePool")
        for extra in ("strides=[2, 2], pads=[1, 1, 1, 1]", "strides=[3, 2], dilations=[2, 3]")
    },
    "antialiased resize": (
        graph(IMAGE + '{ y = Resize<mode="cubic", antialias=1>(x, "", s) }', s=F([1, 1, 0.5, 0.7])),
        "Resize",
    ),
    "affine grid": (
        graph(
            "(float[3, 2, 3] x) => (float[3, 4, 5, 2] y) { y = AffineGrid(x, s) }",
            20,
            s=ints(3, 1, 4, 5),
        ),
        "AffineGrid",
    ),
    "a spectrum": (
        graph("(float[b, 12, 1] x) => (float[b, 7, 2] y) { y = DFT<onesided=1>(x) }"),
        "DFT",
    ),
    "zeros added to a convolution": (
        graph(
            IMAGE + "{ c = Conv(x, w)  s = Shape(c)  z = ConstantOfShape(s)  y = Add(c, z) }",
            w=normal(4, 4, 3, 3),
        ),
        "ConstantOfShape",
    ),
}


def feed_for(model, batch):
    random, feed = np.random.default_rng(batch), {}
    for name, port in declared_inputs(model).items():
        shape = [size if isinstance(size, int) else batch for size in port.dims]
        if name == "mask":
            feed[name] = np.arange(6) < random.integers(1, 7, (batch, 1))
        elif port.dtype.kind == "i":
            feed[name] = random.integers(0 if name == "ids" else -5, 5, shape)
        else:
            feed[name] = random.standard_normal(shape)
    return feed


@pytest.mark.parametrize("case", CASES)
def test_an_expansion_keeps_the_outputs(case):
    source, gone = CASES[case]
    model, notes = normalized(source)
    assert "Written out in operators that TensorRT has" in notes[-1]
    assert gone not in {node.op_type for node in nodes(model.graph)}
    assert known_refusals(model) == set()
    for feed in (feed_for(source, batch) for batch in (1, 3)):
        actual, expected = Session(model)(feed), Session(source)(feed)
        for name in expected:
            assert relative_error(actual[name], expected[name]) < 2e-5


@pytest.mark.parametrize("operator", ["GRU", "LSTM", "RNN"])
def test_a_recurrent_layer_with_the_batch_first(operator):
    gates = {"GRU": 3, "LSTM": 4, "RNN": 1}[operator] * 5
    text = f"""(float[3, 6, 4] x) => (float[3, 6, 1, 5] y) {{
        y = {operator}<hidden_size=5, layout=1>(x, w, r) }}"""
    source, x = graph(text, w=normal(1, gates, 4), r=normal(1, gates, 5)), normal(3, 6, 4)
    (expected,) = ReferenceEvaluator(source).run(None, {"x": x})
    assert relative_error(Session(normalized(source)[0])({"x": x})["y"], expected) < 1e-5


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator", ["GRU", "LSTM", "RNN"])
def test_a_recurrent_layer_stops_at_each_rows_length(operator, direction):
    gates, ways = {"GRU": 3, "LSTM": 4, "RNN": 1}[operator] * 5, 1 + direction.startswith("bi")
    functions = ', activations=["Relu", "Tanh"]' * (operator == "RNN" and ways == 2)
    text = f"""(float[t, b, 4] x, int32[b] n, float[{ways}, b, 5] first)
        => (float[t, ?, b, 5] y, float[?, b, 5] last) {{ y, last =
        {operator}<hidden_size=5, direction="{direction}"{functions}>(x, w, r, bias, n, first) }}"""
    weights = {"w": normal(ways, gates, 4), "r": normal(ways, gates, 5, scale=0.4)}
    source = graph(text, **weights, bias=normal(ways, 2 * gates))
    model = normalized(source)[0]
    assert not any(any(n.input[4:5]) for n in model.graph.node if n.op_type == operator)
    for lengths in ([6, 1, 3, 0], [2, 4]):
        rows = len(lengths)
        feed = {"x": normal(6, rows, 4), "n": np.int32(lengths), "first": normal(ways, rows, 5)}
        actual, expected = Session(model)(feed), Session(source)(feed)
        assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-5


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", ["", ", float[ways, 15, 4] w, float[ways, 15, 5] r"])
def test_a_gru_of_few_units_is_widened_so_that_it_builds_at_batch_size_1(
    direction, given, tmp_path
):
    ways = 1 + (direction == "bidirectional")
    text = f"""(float[6, 1, 4] x, float[ways, 1, 5] h{given})
        => (float[6, ways, 1, 5] y, float[ways, 1, 5] z) {{
        y, z = GRU<hidden_size=5, direction="{direction}">(x, w, r, b, "", h) }}"""
    weights = {"w": normal(ways, 15, 4), "r": normal(ways, 15, 5)}
    feed = {"x": normal(6, 1, 4), "h": normal(ways, 1, 5)} | (weights if given else {})
    source = graph(text, b=normal(ways, 30), **({} if given else weights))
    model = normalized(source)[0]
    actual, expected = Session(model)(feed), Session(source)(feed)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-5
    assert known_refusals(model) == set()
    shapes = {name: (array.shape,) * 3 for name, array in feed.items()}
    settings = BuildSettings(target=find_machine().target(), timeout_s=60)
    assert build_safely(files.save(model, tmp_path), shapes, settings, True, tmp_path / "engine")


BRANCH = """s = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(s)
    a = If(c)<then_branch=t() => (float[?, ?, ?] u) { u = Tanh(x) },
              else_branch=e() => (float[?, ?, ?] v) { v = Relu(x) }>"""
RESIZES = {
    "nearest": ('Resize(a, "", to)', F([1, 1, 2])),
    "linear": ('Resize<mode="linear">(a, "", to)', F([1, 1, 0.6])),
    "one axis": ('Resize<mode="linear", axes=[-1]>(a, "", to)', F([2.5])),
    "sizes": ('Resize<mode="linear", axes=[1, 2]>(a, "", "", to)', ints(6, 20)),
}


@pytest.mark.parametrize("case", RESIZES)
@pytest.mark.parametrize("before", [BRANCH, "a = Relu(x)"])
def test_a_signal_is_resized_as_an_image_only_after_control_flow(case, before):
    node, to = RESIZES[case]
    source = graph(f"(float[b, 4, n] x) => (float[b, c, m] y) {{ {before} y = {node} }}", to=to)
    model = normalized(source)[0]
    assert (model.graph.node[-1].op_type == "Squeeze") == (before == BRANCH)
    for feed in ({"x": normal(2, 4, length)} for length in (5, 17)):
        assert relative_error(Session(model)(feed)["y"], Session(source)(feed)["y"]) < 1e-6


@pytest.mark.parametrize(
    ("step", "refused"),
    [
        ("p = Gather<axis=1>(x, at)", set()),
        ("s = Shape(v)  q = Expand(v, s)  p = Unsqueeze(q, one)", set()),
        ("end = Add(at, one)  p = Slice(x, at, end, one)", {"y_node"}),
        ("k = Add(at, one)  p, places = TopK<axis=1>(x, k)", {"y_node"}),
    ],
)
def test_a_loop_whose_step_sets_a_shape_is_left_for_the_host(step, refused):
    text = f"""(float[b, 6, 8] x, float[b, 8] first) => (float[b, 8] y) {{
        y = Loop(n, "", first)<body=f(int64 i, bool c, float[b, 8] v) => (bool d, float[b, 8] u) {{
            d = Identity(c)  at = Unsqueeze(i, zero)  {step}
            m = ReduceSum<keepdims=0>(p, one)  u = Add(v, m) }}> }}"""
    assert known_refusals(graph(text, n=np.int64(4), zero=ints(0), one=ints(1))) == refused


def test_rows_that_depend_on_each_other_are_not_computed_everywhere():
    body = """{ high = Greater(x, t)  found = NonZero(high)  at = Transpose(found)
        rows = GatherND(x, at)  new = Softmax(rows)  y = ScatterND(x, at, new) }"""
    assert known_refusals(normalized(graph(ROWS + body, t=F(0)))[0]) == {"found_node"}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": normal(16, 4, 9, 9)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_what_onnx_runtime_quantised_goes_back_to_floats(form, per_channel, tmp_path):
    text = """(float[b, 4, 9, 9] x) => (float[b, 16] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  a = Relu(c)  s = Add(a, x)
        p = MaxPool<kernel_shape=[3, 3], strides=[3, 3]>(s)  f = Flatten(p)
        m = MatMul(f, w2)  y = Gemm<transB=1>(m, w3, b3) }"""
    weights = {
        "w1": normal(4, 4, 3, 3, scale=0.2),
        "b1": normal(4),
        "w2": normal(36, 16, scale=0.2),
    }
    plain = graph(text, 17, **weights, w3=SQUARE, b3=BIAS)
    onnx.save(plain, tmp_path / "plain.onnx")
    paths, kind = (tmp_path / "plain.onnx", tmp_path / "q.onnx"), quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, per_channel=per_channel, weight_type=kind)
    else:
        layout = quantization.QuantFormat[form]
        options = {"per_channel": per_channel, "activation_type": kind}
        quantization.quantize_static(*paths, Samples(), layout, **options)
    model, notes = normalized(onnx.load(paths[1]))
    assert any("went back to floats" in note for note in notes)
    assert not [n.op_type for n in model.graph.node if "Linear" in n.op_type or n.domain]
    feed = {"x": normal(16, 4, 9, 9)}
    assert relative_error(Session(model)(feed)["y"], Session(plain)(feed)["y"]) < 0.02


def test_suppression_stops_at_the_number_of_boxes_that_are_kept():
    text = """(float[1, 90, 4] boxes, float[1, 1, 90] scores) => (int64[n] y) {
        kept = NonMaxSuppression(boxes, scores, all, overlap)
        column = Gather<axis=1>(kept, two)
        y = Slice(column, start, end) }"""
    constants = {"two": np.int64(2), "start": ints(0), "end": ints(7), "overlap": F([0.5])}
    source = graph(text, all=ints(2**40), **constants)
    model, feed = normalized(source)[0], feed_for(source, 1)
    assert Session(model)(feed)["y"].tolist() == Session(source)(feed)["y"].tolist()
    model.graph.output.add(name="kept")
    assert len(Session(model)(feed)["kept"]) == 7
