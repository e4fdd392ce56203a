import numpy as np
import pytest
from graphs import convnet, graph, ints, mlp, normal
from projects import NO_REPAIR

from trtforge import TrtforgeError
from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.build.support import probe_support
from trtforge.compiler.graph import files
from trtforge.compiler.graph.edit import element_types, inferred
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.precision.eight_bit import with_eight_bits
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.hazards import untyped
from trtforge.compiler.precision.operands import of_plain_layers
from trtforge.compiler.precision.quantizers import integer_matmuls, store_lone_weights, unquantize
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.records.hardware import BuildSettings, Target
from trtforge.core.records.lowered import Support
from trtforge.core.tensors import relative_error


def lower(project, precision, **support):
    project.configure(precisions=[precision]).until("prepare")
    folder = project.folder / "models/support" / precision
    folder.mkdir(parents=True, exist_ok=True)

    Support(operators=support).save(folder)
    project.stage("lower", "net", precision)
    return project.read(f"lowered/net/{precision}/lowered.json")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_emulation_rounds_after_each_node_as_numpy_does(dtype):
    text = f"({dtype}[64] x) => ({dtype}[64] y) {{ a = Mul(x, k)  b = Add(a, k)  y = Sub(b, k) }}"
    x, k = normal(64, scale=100).astype(dtype), np.array(300, dtype)
    with np.errstate(over="ignore"):
        expected = ((x * k + k) - k).astype("f")
    np.testing.assert_array_equal(emulator(graph(text, k=k))({"x": x})["y"], expected)
    assert np.isinf(expected).any() == (dtype == "float16")


def test_tf32_emulation_rounds_operands_to_ten_bits():
    model = graph("(float[8, 4] x) => (float[8, 4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f"))
    x = 1 + np.abs(normal(8, 4))
    np.testing.assert_array_equal(emulator(model, tf32=True)({"x": x})["y"], x.astype("f2"))


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_a_weight_that_a_kept_node_shares_stays_exact_for_that_node(precision, dtype):
    text = """(float[32, 32] x) => (float[32, 32] kept, float[32, 32] half) {
        kept = MatMul(x, w)
        half = MatMul(x, w)
    }"""
    w = normal(32, 32)
    model = to_half(graph(text, opset=22, w=w), precision, ["kept_node"])
    assert [value.name for value in model.graph.input] == ["x"]
    outputs = emulator(model)({"x": np.eye(32, dtype="f")})
    np.testing.assert_array_equal(outputs["kept"], w)
    np.testing.assert_array_equal(outputs["half"], w.astype(dtype).astype("f"))


def test_a_weight_that_only_a_branch_reads_survives_conversion():
    text = """(float[32, 32] x, bool flag) => (float[32, 32] y) {
        y = If(flag) <
            then_branch = yes () => (float[32, 32] product) { product = MatMul(x, w) },
            else_branch = no () => (float[32, 32] same) { same = Identity(x) }
        >
    }"""
    w = normal(32, 32)
    model = to_half(graph(text, w=w), "fp16", [])
    assert [value.name for value in model.graph.input] == ["x", "flag"]
    outputs = emulator(model)({"x": np.eye(32, dtype="f"), "flag": np.array(True)})
    np.testing.assert_allclose(outputs["y"], w, rtol=2**-10, atol=2**-24)


def test_shares_count_multiply_adds_and_weights(project):
    project.give(convnet(), image=normal(20, 3, 8, 8)).model(keep_fp32="second_*")
    shares = lower(project, "fp16")["shares"]
    work = {"first": 32 * 27 * 64, "second": 32 * 288 * 36, "last": 32 * 4}
    assert shares["multiply_adds"]["tf32"] == pytest.approx(work["second"] / sum(work.values()))
    assert shares["weights"]["fp32"] == pytest.approx(32 * 288 / (32 * 27 + 32 * 288 + 128))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_where_the_runtime_lacks_8_bit_convolution_only_its_weights_are_8_bit(project, precision):
    project.give(convnet(), image=normal(20, 3, 8, 8))
    assert (
        lower(project, precision, Conv="full", MatMul="full")["shares"]["multiply_adds"][precision]
        > 0.8
    )
    lowered = lower(project, precision, Conv="weights", MatMul="full")
    assert lowered["shares"]["multiply_adds"]["fp16"] > 0.99
    assert lowered["shares"]["weights"][precision] > 0.8
    assert f"compute in fp16 from {precision} weights" in lowered["notes"][0]
    assert (
        "Nothing in the model"
        in lower(project, precision, Conv="none", MatMul="none")["unsupported"]
    )


def test_a_graph_with_nothing_lowered_does_not_get_the_name(project):
    project.give(mlp(), x=normal(20, 16)).model(keep_fp32=["hidden_node", "product_node"])
    assert "Nothing in the model would be fp16" in lower(project, "fp16")["unsupported"]
    with pytest.raises(TrtforgeError, match='Did you mean "hidden_node"'):
        lower(project.model(keep_fp32=["hiden_node"]), "fp16")


def test_int8_products_have_fp32_results(project):

    lower(project.give(mlp(), x=normal(20, 16)), "int8", MatMul="full")
    model = files.load(project.folder / "models/lowered/net/int8/model.onnx")
    products = [
        n for n in model.graph.node if n.op_type == "MatMul" and n.name in integer_matmuls(model)
    ]
    assert [element_types(model)[node.output[0]] for node in products] == [1, 1]


def test_a_range_from_a_handful_of_samples_does_not_clip_the_rest(project):
    row = project.configure(precisions=["int8"]).give(mlp(), x=normal(32, 16)).run()["int8", 4]
    assert row["accuracy"]["relative_error"] < 0.04


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_attentions_own_products_stay_in_fp16_however_it_is_written(project, precision):
    """PyTorch exports a guard against NaN after the Softmax."""
    model = graph(
        """(float[batch, 32, 32] x) => (float[batch, 32, 32] y) {
            q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
            turned = Transpose<perm = [0, 2, 1]>(k) scores = MatMul(q, turned)
            masked = Add(scores, mask) soft = Softmax(masked) bad = IsNaN(soft)
            safe = Where(bad, zero, soft) mixed = MatMul(safe, v) y = MatMul(mixed, wo) }""",
        **{f"w{n}": normal(32, 32, seed=ord(n), scale=0.1) for n in "qkvo"},
        mask=normal(32, 32),
        zero=np.float32(0),
    )
    info = lower(project.give(model, x=normal(20, 32, 32)), precision, MatMul="full")
    in_fp16 = {name for name, kind in info["shares"]["products"].items() if kind != precision}
    assert in_fp16 == {"scores_node", "mixed_node"}
    assert info["shares"]["multiply_adds"] == pytest.approx({precision: 2 / 3, "fp16": 1 / 3})


def test_budgets_per_output_and_a_metric_of_the_users(project):
    (project.folder / "my_metric.py").write_text(
        "def fine_digits(samples):\n"
        "    return sum(float(s['outputs']['y'].astype('f2').item(0) != "
        "s['outputs']['y'].item(0)) for s in samples)\n"
    )
    project.give(mlp(), x=normal(20, 16)).configure(precisions=["fp32", "fp16"], lower=NO_REPAIR)
    fp32, fp16 = project.model(metric="my_metric:fine_digits").run().values()
    assert (fp32["status"], fp32["accuracy"]["metric"]) == ("passed", 20)
    assert fp16["reason"] == "my_metric:fine_digits drops by 20, from 20, and may drop by 0.01."
    project.configure(precisions=["fp16"])
    row = project.model(metric=None, outputs={"y": {"relative_error": 1e-5}}).run()["fp16", 4]
    assert (row["status"], row["fault"]) == ("failed", "precision")
    with pytest.raises(TrtforgeError, match=r'no output "yy"\.\sDid you mean "y"'):
        project.model(outputs={"yy": {"relative_error": 1}}).run()


def test_fp8_needs_no_weights_alone():
    """TensorRT-RTX would widen those to 16 bits, so it must take fp8 in full."""
    support = probe_support("fp8", Target(runtime=find_machine().runtime))
    assert set(support.operators.values()) == {"full"}


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transB=1>(x, w)"])
def test_int8_weights_alone_are_8_bit_in_the_engine(product, tmp_path):
    text = f"(float[2, 1024] x) => (float[2, 1024] y) {{ y = {product} }}"
    model = graph(text, 21, w=normal(1024, 1024))
    model = with_eight_bits(model, "int8", of_plain_layers(model, {"x"}), {"x": 1})
    unquantize(model, lambda node, is_weight: not is_weight)
    feed, model = {"x": normal(2, 1024)}, to_half(model, "fp16", ())
    expected = emulator(model)(feed)["y"]
    store_lone_weights(model)
    assert relative_error(emulator(model)(feed)["y"], expected) < 1e-4
    machine, shapes = find_machine(), {"x": ((2, 1024),) * 3}
    settings = BuildSettings(target=Target(runtime=machine.runtime))
    build_safely(files.save(model, tmp_path), shapes, settings, True, tmp_path / "engine")
    assert (tmp_path / "engine").stat().st_size < 1.5 * 2**20


RECURRENT = {
    "a GRU with lengths": (3, 'y0, h = GRU<hidden_size=8, linear_before_reset=1>(t, w, r, "", n)'),
    "an LSTM with lengths": (4, 'y0, h = LSTM<hidden_size=8>(t, w, r, "", n)'),
    "its last cell state": (4, 'y0, y1, h = LSTM<hidden_size=8>(t, w, r, "", n)'),
}
SPECTRUM = """(float[b, 96] x) => (float[b, 5, 8] y) { z = STFT(x, hop, window)
    power = ReduceL2<keepdims=0>(z, last)  y = MatMul(power, out) }"""


def spectrum():
    given = {"hop": np.int64(16), "window": np.hanning(32).astype("f"), "last": ints(-1)}
    return graph(SPECTRUM, **given, out=normal(17, 8))


@pytest.mark.parametrize("case", RECURRENT)
def test_a_recurrent_layer_builds_in_16_bits(project, case):
    gates, node = RECURRENT[case]
    text = f"""(float[b, 6, 8] x, int32[b] n) => (float[b, 8] y) {{
        a = Relu(x)  t = Transpose<perm=[1, 0, 2]>(a)  {node}
        last = Squeeze(h, zero)  y = MatMul(last, out) }}"""
    w, r = (normal(1, gates * 8, 8, seed=seed, scale=0.3) for seed in (0, 1))
    model = graph(text, w=w, r=r, zero=ints(0), out=normal(8, 8))
    project.give(model, x=normal(24, 6, 8), n=np.arange(24, dtype="i") % 6 + 1)
    rows = project.configure(precisions=["fp16", "bf16"]).run()
    assert [row["status"] for row in rows.values()] == ["passed"] * 2
    assert (rows["fp16", 4]["multiply_add_share"] == {"fp16": 1}) == case.endswith("lengths")


def test_what_follows_a_spectrum_is_lowered(project):
    row = project.give(spectrum(), x=normal(24, 96)).run()["fp16", 4]
    assert (row["status"], row["multiply_add_share"]) == ("passed", {"fp16": 1})


def test_nodes_of_unknown_type_are_found():
    source, model = spectrum(), normalized(spectrum())[0]
    assert untyped(source, inferred(source)) == ["z_node", "power_node"]
    assert untyped(model, inferred(model)) == []
