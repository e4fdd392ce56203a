"""Group norms keep their epsilon. With a GPU, the rows here are of real engines."""

import re

import numpy as np
import pytest
from graphs import graph, ints, normal

from trtforge.compiler.graph.normalize import normalized, tidied
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision import group_norms

NOTE = "Spelled out, as TensorRT would ignore their epsilon"
FORMS = {
    "onnx": "normed = GroupNormalization<num_groups=8, epsilon={}>(wide, gain, shift)",
    "pytorch": """rows = Reshape(wide, groups)
        normed = InstanceNormalization<epsilon={}>(rows, ones, zeros)
        size = Shape(wide) back = Reshape(normed, size)
        scaled = Mul(back, gains) image = Add(scaled, shifts)""",
    "instance": "normed = InstanceNormalization<epsilon={}>(wide, gain, shift)",
}


def between_convolutions(form, epsilon, scale=0.003, bias=0.0, sides="8, 8"):
    """The variances of its groups are about the sum of the squares of `scale` and `bias`."""
    text = f"""(float[batch, 16, {sides}] x) => (float[batch, 16, {sides}] y) {{
        wide = Conv<pads=[1, 1, 1, 1]>(x, w, b) {FORMS[form].format(f"{epsilon:.1e}")}
        y = Conv<pads=[1, 1, 1, 1]>({"image" if form == "pytorch" else "normed"}, last) }}"""
    return with_weights(text, scale, bias)


def with_weights(text, scale=1.0, bias=0.0):
    weights = {"w": normal(32, 16, 3, 3, scale=scale / 12), "last": normal(16, 32, 3, 3, scale=0.1)}
    weights |= {"b": np.tile(np.float32([bias, -bias]), 16), "groups": ints(0, 8, -1)}
    weights |= {"gain": 1 + normal(32, scale=0.1), "shift": normal(32, seed=1, scale=0.1)}
    weights |= {f"{name}s": weights[name][:, None, None] for name in ("gain", "shift")}
    return tidied(graph(text, 21, ones=np.ones(8, "f"), zeros=np.zeros(8, "f"), **weights))


def row_and_kernels(project, model, precision):
    """The row, and the epsilon of each channels-last group norm in the source of its kernels."""
    project.configure(precisions=[precision]).give(model, x=normal(12, 16, 8, 8))
    row = project.run()[precision, 4]
    assert (row["status"], row["workaround"]) == ("passed", None), row["reason"]
    engine = (project.folder / row["engine"]).read_bytes()
    calls = re.findall(rb"tile_norm_non_contiguous<[^\n]*__v\d+,([^,\n]+)\);", engine)
    return row, {float(each) for each in calls}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("form", "epsilon"), [("onnx", 1e-3), ("pytorch", 1e-6)])
def test_one_whose_epsilon_matters_does_not_get_the_kernel(project, form, epsilon, precision):
    row, epsilons = row_and_kernels(project, between_convolutions(form, epsilon), precision)
    assert f'{NOTE}: "normed_node".' in row["notes"]
    assert epsilons == set()
    assert row["multiply_add_share"] == {precision: 1}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("form", ["onnx", "pytorch"])
def test_one_with_large_variances_gets_the_kernel_with_the_other_epsilon(project, form, precision):
    model = between_convolutions(form, 1e-6, scale=1, bias=2)
    row, epsilons = row_and_kernels(project, model, precision)
    assert not any(NOTE in note for note in row["notes"])
    assert epsilons == {1e-5}


@pytest.mark.parametrize("form", ["onnx", "pytorch"])
@pytest.mark.parametrize(("epsilon", "bias"), [(1e-3, 0.1), (1e-6, 0.1), (1e-6, 0), (0, 0.01)])
def test_the_error_is_that_of_a_blank_input_where_its_variance_is_least(form, epsilon, bias):
    model = between_convolutions(form, epsilon, scale=1, bias=bias)
    errors = group_norms.epsilon_errors(model, [{"x": normal(2, 16, 8, 8)}])
    expected = abs(np.sqrt((bias**2 + epsilon) / (bias**2 + 1e-5)) - 1)
    assert errors == {"normed_node": pytest.approx(expected, rel=1e-3)}


@pytest.mark.parametrize("form", ["onnx", "pytorch"])
@pytest.mark.parametrize("sides", [(8, 8), (3, 5)])
def test_the_spelling_gives_the_same_at_any_size(form, sides):
    model = between_convolutions(form, 1e-3, bias=0.01, sides="high, wide")
    spelled, names = group_norms.with_own_epsilons(model, harmless=())
    assert names == ["normed_node"]
    assert not any(node.op_type.endswith("Normalization") for node in spelled.graph.node)
    feed = {"x": normal(3, 16, *sides)}
    np.testing.assert_allclose(Session(spelled)(feed)["y"], Session(model)(feed)["y"], atol=1e-5)


def test_one_in_a_branch_is_not_measured_and_so_is_spelled_out():
    text = """(float[2, 8, 4] x, bool is_on) => (float[2, 8, 4] y) { y = If(is_on) <
        then_branch = on () => (float[2, 8, 4] normed) {
            [norm] normed = GroupNormalization<num_groups=2, epsilon=0.5>(x, gain, gain) },
        else_branch = off () => (float[2, 8, 4] same) { same = Identity(x) }> }"""
    model, feed = graph(text, 21, gain=normal(8)), {"x": normal(2, 8, 4), "is_on": np.array(True)}
    assert group_norms.epsilon_errors(model, [feed]) == {}
    spelled, names = group_norms.with_own_epsilons(model, harmless=())
    assert names == ["norm"]
    np.testing.assert_allclose(Session(spelled)(feed)["y"], Session(model)(feed)["y"], atol=1e-5)


@pytest.mark.parametrize(("form", "epsilon"), [("onnx", 1e-5), ("pytorch", 1e-5), ("instance", 1)])
def test_norms_that_tensorrt_gets_right_are_left_alone(form, epsilon):
    model = between_convolutions(form, epsilon)
    assert group_norms.with_own_epsilons(model, harmless=()) == (model, [])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("form", ["onnx", "pytorch"])
def test_a_norm_of_an_input_does_not_get_the_kernel_that_hopper_lacks(project, form, precision):
    text = f"""(float[batch, 32, 32, 32] wide) => (float[batch, 16, 32, 32] y) {{
        {FORMS[form].format("1e-5")}
        y = Conv<pads=[1, 1, 1, 1]>({"image" if form == "pytorch" else "normed"}, last) }}"""
    project.configure(precisions=[precision]).give(with_weights(text), wide=normal(12, 32, 32, 32))
    row = project.run()[precision, 4]
    assert (row["status"], row["workaround"]) == ("passed", None), row["reason"]
    assert b" kernel_kind=27 " not in (project.folder / row["engine"]).read_bytes()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_one_with_a_gain_for_each_group_builds_at_a_later_opset_too(project, precision):
    text = """(float[batch, 16, 8, 8] x) => (float[batch, 32, 8, 8] y) { wide = Conv(x, w)
        y = GroupNormalization<num_groups=8, epsilon=0.01>(wide, gain, shift) }"""
    weights = {"w": normal(32, 16, 1, 1), "gain": normal(8), "shift": normal(8, seed=1)}
    model, x = graph(text, 18, **weights), normal(12, 16, 8, 8)
    prepared = normalized(model)[0]
    np.testing.assert_allclose(
        Session(prepared)({"x": x})["y"], Session(model)({"x": x})["y"], atol=1e-5
    )
    row = project.configure(precisions=[precision]).give(model, x=x).run()[precision, 4]
    assert row["status"] == "passed", row["reason"]
