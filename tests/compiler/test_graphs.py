"""Awkward graphs get a right engine or a clear refusal."""

import numpy as np
import onnx
import pytest
from graphs import convnet, graph, ints, mlp, normal
from onnx import helper

from trtforge import TrtforgeError
from trtforge.compiler.graph import edit

N, W, X = 20, normal(16, 16, scale=0.25), normal(20, 16)
HEAD = "(float[batch, 16] x) => (float[batch, 16] y)"
F = np.float32


def quantized(zero):
    body = """{ q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        wd = DequantizeLinear(wq, s, wz)  y = MatMul(d, wd) }"""
    return graph(HEAD + body, s=F(0.03), z=zero, wz=np.int8(0), wq=(W * 30).astype("i1"))


def untidy():
    """Unsorted, unnamed, with its weights listed as inputs and a stale recorded shape."""
    model = mlp()
    nodes = list(reversed(model.graph.node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    for node in model.graph.node:
        node.name = ""
    model.graph.input.append(helper.make_tensor_value_info("w1", 1, [16, 32]))
    model.graph.value_info.append(helper.make_tensor_value_info("hidden", 1, [1, 32]))
    return model


def with_function():
    model = graph(HEAD + "{ h = MatMul(x, w)  y = mine.Twice(h) }", w=W)
    model.opset_import.append(helper.make_opsetid("mine", 1))
    text = '<domain: "mine", opset_import: ["" : 19]> Twice (a) => (b) { b = Add(a, a) }'
    model.functions.append(onnx.parser.parse_function(text))
    return model


def with_domain(model, domain):
    model.opset_import.append(helper.make_opsetid(domain, 1))
    return model


def shapeless():
    model = mlp()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    return model


def renamed(model, names):
    edit.rename(model.graph, names)
    return model


def with_dims(model, *dims):
    edit.set_dims(model.graph.input[0], dims)
    return model


def bfloat16():
    text = "(bfloat16[batch, 16] x) => (bfloat16[batch, 16] y) { y = MatMul(x, w) }"
    return graph(text, w=W.astype("bfloat16"))


# Each: the graph, its data, and words that the report must contain.
GOOD = {
    "float64": (mlp(dtype="double"), {"x": X.astype("d")}, "no float64"),
    "float64 convolution": (
        graph(
            "(double[b, 2, 4, 4] x) => (double[b, 4, 2, 2] y) { y = Conv(x, w) }",
            w=normal(4, 2, 3, 3).astype("d"),
        ),
        {"x": normal(N, 2, 4, 4)},
        "only the converted graph",
    ),
    "already fp16": (mlp(dtype="float16"), {"x": X}, "rounded to float16"),
    "untidy": (untidy(), {"x": X}, ""),
    "local function": (with_function(), {"x": X}, ""),
    "odd names": (
        renamed(mlp(), {"x": "serving:0", "y": "out/a b$(c)", "hidden": "é"}),
        {"serving:0": X},
        "",
    ),
    "opset 7": (
        graph(HEAD + "{ h = MatMul(x, w)  y = Clip<min=-1.0, max=1.0>(h) }", 7, w=W),
        {"x": X},
        "from opset 7",
    ),
    "old softmax over two axes": (
        graph(
            "(float[b, 4, 16] x) => (float[b, 4, 16] y) { h = MatMul(x, w)  y = Softmax(h) }",
            11,
            w=W,
        ),
        {"x": normal(N, 4, 16)},
        "from opset 11",
    ),
    "unnamed and -1 axes": (
        with_dims(convnet(), -1, 3, None, -1),
        {"image": normal(N, 3, 6, 9)},
        "",
    ),
    "fortran order": (convnet(), {"image": np.asfortranarray(normal(N, 3, 8, 8))}, ""),
    "batch fixed at 1": (mlp(batch=1), {"x": X}, "fixed at 1"),
    "batch fixed at 3, in a Reshape too": (
        graph(
            "(float[3, 4, 4] x) => (float[3, 16] y) { f = Reshape(x, s)  y = MatMul(f, w) }",
            w=W,
            s=ints(3, 16),
        ),
        {"x": normal(N, 4, 4)},
        "now follow it",
    ),
    "flattened to [1, -1]": (
        graph(
            "(float[1, 4, 4] x) => (float[1, 16] y) { f = Reshape(x, s)  y = MatMul(f, w) }",
            w=W,
            s=ints(1, -1),
        ),
        {"x": normal(N, 1, 4, 4)},
        "now follow it",
    ),
    "unnamed batch on the second axis": (
        graph(
            "(float[?, ?, 16] x) => (float[?, 16] y) { h = MatMul(x, w)  y = "
            "ReduceMean<keepdims=0>(h, a) }",
            w=W,
            a=ints(0),
        ),
        {"x": normal(9, N, 16)},
        "",
    ),
    "recurrent, with states": (
        graph(
            """(float[5, n, 16] x, float[1, n, 8] h) => (float[5, 1, n, 8] y, float[1, n, 8] last)
            { y, last = GRU<hidden_size=8>(x, w, r, , , h) }""",
            w=normal(1, 24, 16, scale=0.2),
            r=normal(1, 24, 8, scale=0.2),
        ),
        {"x": normal(5, N, 16), "h": normal(1, N, 8)},
        "",
    ),
    "scalar input, inputs in another order": (
        graph(
            "(float t, float[b, 16] x) => (float[b, 16] y) { h = MatMul(x, w)  y = Div(h, t) }", w=W
        ),
        {"x": X, "t": F(2)},
        "",
    ),
    "unused and passed-through inputs": (
        graph(
            "(float[b, 16] x, int32[b] id, bool[b] idle) => (float[b, 16] y, int32[b] id) { y = "
            "MatMul(x, w) }",
            w=W,
        ),
        {"x": X, "id": np.arange(N), "idle": np.ones(N, bool)},
        "",
    ),
    "input that sets a shape": (
        graph(
            "(float[b, 16] x, int64[1] n) => (float[b, k] y) { h = MatMul(x, w)  y = Slice(h, z, "
            "n, a) }",
            w=W,
            z=ints(0),
            a=ints(1),
        ),
        {"x": X, "n": ints(9)},
        "became constants",
    ),
    "one name for two sizes": (
        graph(
            "(float[b, n, 16] p, float[b, n, 16] q) => (float[b, n, n] y) { t = "
            "Transpose<perm=[0, 2, 1]>(q)  y = MatMul(p, t) }"
        ),
        {"p": normal(N, 3, 16), "q": normal(N, 7, 16)},
        "",
    ),
    "output with no batch axis, and a flattened one": (
        graph(
            "(float[b, 16] x) => (float[n] y, float[4, 4] t) { h = MatMul(x, w)  y = Reshape(h, "
            "s)  t = Neg(c) }",
            w=W,
            s=ints(-1),
            c=normal(4, 4),
        ),
        {"x": X},
        "",
    ),
    "squeezed output": (
        graph("(float[b, 16] x) => (float[b, 16] y) { h = MatMul(x, w)  y = Squeeze(h) }", w=W),
        {"x": X},
        "",
    ),
    "batch axis squeezed away": (
        graph(
            "(float[batch, 16] x) => (float[16] y) { h = MatMul(x, w)  y = Squeeze(h, s) }",
            w=W,
            s=ints(0),
        ),
        {"x": X},
        "written for one sample",
    ),
    "token ids stored as int32": (
        graph(
            "(int64[b, 6] ids) => (float[b, 6, 16] y) { e = Gather(t, ids)  y = MatMul(e, w) }",
            t=normal(5000, 16),
            w=W,
        ),
        {"ids": np.random.default_rng(0).integers(5000, size=(N, 6), dtype="i4")},
        "",
    ),
    "uint8 in and out": (
        graph(
            """(uint8[b, 16] x) => (uint8[b, 16] y) {
            f = Cast<to=1>(x)  d = Div(f, k)  h = MatMul(d, w)
            s = Sigmoid(h)  m = Mul(s, k)  y = Cast<to=2>(m) }""",
            w=W,
            k=F(255),
        ),
        {"x": np.random.default_rng(0).integers(256, size=(N, 16), dtype="u1")},
        "",
    ),
    "tied indices": (
        graph(
            "(float[b, 16] x) => (int64[b] top, float[b, 3] v, int64[b, 3] i) { h = MatMul(x, w) "
            " top = ArgMax<axis=1, keepdims=0>(h)  v, i = TopK(h, k) }",
            w=np.repeat(W[:, :4], 4, 1) + normal(16, 16, scale=1e-5),
            k=ints(3),
        ),
        {"x": X},
        "",
    ),
    "squares past fp16": (
        graph(
            HEAD + "{ sq = Mul(x, x)  m = ReduceMean(sq, a)  r = Sqrt(m)"
            "  n = Div(x, r)  y = MatMul(n, w) }",
            w=W,
            a=ints(1),
        ),
        {"x": X * 400},
        'cannot hold them: "sq_node"',
    ),
    "values below fp16": (
        graph(
            HEAD + "{ t = Mul(x, small)  u = Div(t, small)  y = MatMul(u, w) }", w=W, small=F(1e-7)
        ),
        {"x": X},
        'cannot hold them: "t_node", "u_node"',
    ),
    "mask filled with the lowest float": (
        graph(
            "(float[b, 16] x, bool[b, 16] m) => (float[b, 16] y) { h = MatMul(x, w)  f = "
            "Where(m, h, low)  y = Softmax(f) }",
            w=W,
            low=np.finfo("f").min,
        ),
        {"x": X, "m": np.tile(np.arange(16) < 9, (N, 1))},
        "clamped",
    ),
    "masked output": (
        graph(
            "(float[b, 16] x, bool[b, 16] m) => (float[b, 16] y) { h = MatMul(x, w)  y = "
            "Where(m, h, low) }",
            w=W,
            low=F(-np.inf),
        ),
        {"x": X, "m": np.tile(np.arange(16) < 9, (N, 1))},
        "Kept in fp32",
    ),
    "resize by scales": (
        graph(
            "(float[b, 2, 4, 4] x) => (float[b, 4, 6, 6] y) { r = Resize(x, , s)  y = Conv(r, w) }",
            s=np.array([1, 1, 2, 2], "f"),
            w=normal(4, 2, 3, 3),
        ),
        {"x": normal(N, 2, 4, 4)},
        "",
    ),
    "loop that reads an outer weight": (
        graph(
            HEAD
            + """{ h = MatMul(x, w)  y = Loop(n, t, h)
            <body = g (int64 i, bool c, float[batch, 16] s)
            => (bool d, float[batch, 16] o) {
            d = Identity(c)  m = MatMul(s, w)  o = Tanh(m) }> }""",
            n=np.int64(3),
            t=True,
            w=W,
        ),
        {"x": X},
        "",
    ),
    "operator from another domain": (
        with_domain(
            graph(HEAD + "{ h = MatMul(x, w)  g = com.microsoft.Gelu(h)  y = MatMul(g, w) }", w=W),
            "com.microsoft",
        ),
        {"x": X},
        "",
    ),
    "no declared shape": (shapeless(), {"x": X}, ""),
    "uint8 transposed before its cast": (
        graph(
            """(uint8[b, 4, 4, 3] x) => (float[b, 4, 2, 2] y) {
            t = Transpose<perm=[0, 3, 1, 2]>(x)  f = Cast<to=1>(t)  y = Conv(f, w) }""",
            w=normal(4, 3, 3, 3),
        ),
        {"x": np.random.default_rng(0).integers(256, size=(N, 4, 4, 3), dtype="u1")},
        "cast before",
    ),
    "guard below fp16": (
        graph(
            HEAD + "{ a = Relu(x)  e = Add(a, eps)  g = Log(e)  y = MatMul(g, w) }",
            w=W,
            eps=F(1e-12),
        ),
        {"x": X},
        '"e_node", "g_node"',
    ),
    "sine of a large position": (
        graph(
            """(int64[b, 1] t) => (float[b, 16] y) {
            f = Cast<to=1>(t)  a = Mul(f, rates)  s = Sin(a)  y = MatMul(s, w) }""",
            w=W,
            rates=np.geomspace(1, 1e-3, 16, dtype="f"),
        ),
        {"t": np.arange(N)[:, None] * 251 + 1},
        '"f_node", "a_node". Kept in fp32, as fp16 has too few digits: "s_node"',
    ),
    "branch": (
        graph(
            """(float[b, 16] x, bool c) => (float[b, 16] y) { h = MatMul(x, w)
            y = If(c) <then_branch = t () => (float[b, 16] p) { p = Relu(h) },
                       else_branch = e () => (float[b, 16] q) { q = Neg(h) }> }""",
            w=W,
        ),
        {"x": X, "c": np.array(True)},
        "",
    ),
}


@pytest.mark.parametrize("case", GOOD)
def test_an_awkward_graph_passes_at_fp16(project, case):
    model, data, words = GOOD[case]
    row = project.give(model, **data).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    assert words in " ".join(row["notes"] + project.results()["models"]["net"]["notes"])


def test_a_bf16_source_keeps_its_interface_and_widens_for_fp32(project):
    rows = project.configure(precisions=["bf16", "fp32"]).give(bfloat16(), x=X).run()
    assert [(row["status"], row["weight_share"]) for row in rows.values()] == [
        ("passed", {"bf16": 1}),
        ("passed", {"fp32": 1}),
    ]
    assert (
        project.read("engines/net/fp32/4/manifest.json")["interface"]["inputs"]["x"]["dtype"]
        == "bfloat16"
    )


def test_a_float64_source_can_be_quantised(project):
    row = (
        project.configure(precisions=["int8"])
        .give(mlp(dtype="double"), x=normal(200, 16))
        .run()["int8", 4]
    )
    assert (row["status"], row["multiply_add_share"]) == ("passed", {"int8": 1})


def test_a_quantised_source_is_int8_and_nothing_else(project):
    rows = project.configure(precisions=["int8", "fp16"]).give(quantized(np.int8(0)), x=X).run()
    assert (rows["int8", 4]["status"], rows["int8", 4]["multiply_add_share"]) == (
        "passed",
        {"int8": 1},
    )
    assert (rows["fp16", 4]["status"], rows["fp16", 4]["engine"]) == ("unsupported", None)
    assert "already quantised" in rows["fp16", 4]["reason"]


ONLY_ONE = {
    "samples mix": (
        graph(HEAD + "{ h = MatMul(x, w)  s = Softmax<axis=0>(h)  y = Add(h, s) }", w=W),
        X,
        '"y" for one sample changes',
    ),
    "mean over the batch": (
        graph(
            "(float[batch, 16] x) => (float[1, 16] y) { h = MatMul(x, w)  y = ReduceMean(h, a) }",
            w=W,
            a=ints(0),
        ),
        X,
        '"y" for one sample changes',
    ),
    "fixed shape, before a selection": (
        graph(
            """(float[batch, 16] x) => (int64[1, n] y) {
            h = MatMul(x, w)  row = Squeeze(h, s)  high = Relu(row)  y = NonZero(high) }""",
            w=W,
            s=ints(0),
        ),
        X,
        "row_node",
    ),
    "no batch axis": (
        graph("(float[16] x) => (float[16] y) { y = MatMul(x, w) }", w=W),
        X,
        "no batch axis",
    ),
}


@pytest.mark.parametrize("case", ONLY_ONE)
def test_a_graph_that_cannot_batch_is_built_only_at_size_one(project, case):
    model, data, words = ONLY_ONE[case]
    rows = project.configure(batch_sizes=[1, 4]).give(model, x=data).run()
    assert [row["status"] for row in rows.values()] == ["passed", "unsupported"]
    assert words in rows["fp16", 4]["reason"]
    with pytest.raises(TrtforgeError, match=r"(?s)batch size 4.*batch_sizes: \[1\]"):
        project.stage("gate")


REFUSED = {
    "dropout in training": (
        graph(HEAD + "{ y = Dropout(x, r, t) }", r=F(0.5), t=True),
        '"y_node" .Dropout',
    ),
    "nothing for an engine": (
        graph("(float[b, 16] x) => (int64[2, n] y) { y = NonZero(x) }"),
        '"y_node" .NonZero.*nothing for an engine to do',
    ),
    "strings": (
        graph("(string[b] x) => (string[b] y) { y = Identity(x) }"),
        '"x" is not a tensor of real numbers',
    ),
    "not finite": (
        graph(HEAD + "{ y = Div(x, z) }", z=F(0)),
        "the model itself gives no finite value",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_graph_that_cannot_be_right_is_refused_before_any_build(project, case):
    model, message = REFUSED[case]
    with pytest.raises(TrtforgeError, match=message):
        project.give(model, x=X).until("reference")


def test_external_weights_are_read_and_watched(project):
    file = project.folder / "data/net.onnx"
    onnx.save(mlp(), file, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert project.give(x=X).run()["fp16", 4]["status"] == "passed"
    key, weights = project.read("keys/export-net.json"), file.with_name("w.bin")
    weights.write_bytes(weights.read_bytes()[:-8])
    project.stage("probe")
    assert project.read("keys/export-net.json") != key
    with pytest.raises(TrtforgeError, match=r"w\.bin is cut short"):
        project.stage("export", "net")
    weights.unlink()
    with pytest.raises(TrtforgeError, match=r"w\.bin does not exist"):
        project.stage("probe")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (mlp().SerializeToString()[:900], "cut short"),
        (b"", "no complete ONNX graph"),
        (b"<html>404</html>", "not ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
    ids=["truncated", "empty", "html", "lfs"],
)
def test_a_file_that_is_no_model_stops_the_probe(project, content, message):
    (project.folder / "data/net.onnx").write_bytes(content)
    with pytest.raises(TrtforgeError, match=message):
        project.give(x=X).stage("probe")


def test_a_fault_only_at_the_largest_shape_fails_the_cell(project):
    text = """(float[b, steps, 16] x) => (float[b, 1, 16] y) {
        h = MatMul(x, w)  p = Abs(h)  s = ReduceSum(p, a)  y = Div(s, k) }"""
    project.model(shapes={"steps": {"min": 1, "opt": 2, "max": 400}})
    project.configure(lower={"repair": False})
    row = project.give(graph(text, w=W, a=ints(1), k=F(100)), x=normal(N, 2, 16, scale=400)).run()[
        "fp16", 4
    ]
    assert row["status"] == "failed"
    assert row["reason"].startswith('At the max shape: Output "y" is non-finite')
    shapes = project.read("engines/net/fp16/4/manifest.json")["shapes"]["x"]
    assert shapes == [[4, 1, 16], [4, 2, 16], [4, 400, 16]]


def test_a_dynamic_profile_is_one_engine_for_every_batch_size(project):
    rows = (
        project.configure(batch_sizes=[1, 3, 8], build={"profile": "dynamic"})
        .give(mlp(), x=X)
        .run()
    )
    assert {(row["status"], row["engine"]) for row in rows.values()} == {
        ("passed", "models/engines/net/fp16/1/model.engine")
    }
    assert project.read("engines/net/fp16/1/manifest.json")["batch_range"] == [1, 8]


def test_a_dynamic_engine_fails_with_another_build_of_itself(project):
    """As on a second machine, whose builder need not give the same bytes."""
    project.configure(batch_sizes=[1, 3], build={"profile": "dynamic"}).give(mlp(), x=X).run()
    for name in ("validation", "timing"):
        file = project.folder / f"models/results/{name}/net/fp16/3/{name}.json"
        text = file.read_text().replace(project.rows()["fp16", 3]["engine_sha256"], "0" * 64)
        file.write_text(text.replace('"passed"', '"failed"'))
    project.stage("report")
    row = project.rows()["fp16", 1]
    assert (row["status"], row["recommended"]) == ("failed", False)
    assert "validated only at batch size 1." in row["notes"][-1]


def test_tensorrt_rtx_takes_no_plugin_and_the_report_says_so(project):
    (project.folder / "data/libmine.so").write_bytes(b"never loaded")
    project.configure(build={"runtime": "tensorrt-rtx"}).model(plugins="data/libmine.so")
    assert project.give(mlp(), x=X).run()["fp16", 4]["status"] == "passed"
    assert list(project.read("engines/net/fp16/4/manifest.json")["sha256"]) == ["model.engine"]
    assert "plugins has no effect: TensorRT-RTX takes no plugin" in project.results()["notes"][0]


def test_an_input_whose_name_looks_like_a_pattern_gets_its_own_shapes(project):
    model = graph(
        "(float[b, n] a, float[b, 3] x0) => (float[b, ?] y) { y = Concat<axis=1>(a, x0) }"
    )
    edit.rename(model.graph, {"a": "x[0]"})
    project.configure(precisions=["fp32"]).model(shapes={"n": [1, 4, 8]})
    project.give(model, **{"x[0]": normal(20, 4), "x0": normal(20, 3)})
    assert project.run()["fp32", 4]["status"] == "passed"
