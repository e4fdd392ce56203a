"""A graph that is written for one sample gives each sample of a batch what it gives it alone."""

import numpy as np
import pytest
from graphs import graph, ints, normal, prepared, samples_for

from trtforge.compiler.graph.editor import edited
from trtforge.compiler.graph.per_sample.copies import unroll_samples
from trtforge.compiler.graph.prepare import _declare
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import nodes
from trtforge.core.batching import join, split
from trtforge.core.tensors import relative_error

F = np.float32
WEIGHTS = {
    "w": normal(8, 8, scale=0.4),
    "v": normal(8, 1, scale=0.4),
    "kernel": normal(4, 4, 3, 3, scale=0.2),
    "half": F(0.5),
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "three": np.int64(3),
    "first": np.int64(0),
    "gains": ints(2, 4, 1, 1),
    "table": ints(2, 4),
    "row": ints(1, -1),
}
ROW = "(float[1, 8] x) => (float[1, 8] y)"
SCORE = "s = MatMul(x, v)  c = Greater(s, half)"
STYLED = """(float[1, 4, 6, 6] x, float[1, 4, 1, 1] style) => (float[1, ?, ?, ?] y) {
    k = Mul(kernel, style)"""
# Every case sums over all axes, which no graph that merely declares a batch axis would survive.
TOTAL = "t = Reshape(x, table)  all = ReduceSum<keepdims=0>(t)  m = Mul(t, all)"


def branch(name, first, second, condition="c"):
    return f"""{name} = If({condition})<then_branch=a() => (float[?, ?] p) {{ {first} }},
        else_branch=b() => (float[?, ?] q) {{ {second} }}>"""


def on_a_table(body, result="float[?, ?] y"):
    return f"(float[1, 8] x) => ({result}) {{ {TOTAL}  {body} }}"


INNER = branch("u", "p = Tanh(h)", "q = Neg(h)", "d").replace("p", "pp").replace(" q", " qq")
AT_ONCE = {
    "a branch on a score": ROW + f"{{ {SCORE} {branch('y', 'p = MatMul(x, w)', 'q = Neg(x)')} }}",
    "the same with a dynamic batch axis": ROW.replace("1,", "b,")
    + f"{{ {SCORE} {branch('y', 'p = MatMul(x, w)', 'q = Neg(x)')} }}",
    "a branch on a maximum": ROW
    + f"""{{ s = ReduceMax<keepdims=0>(x)  c = Greater(s, half)
        {branch("y", "p = MatMul(x, w)", "q = Neg(x)")} }}""",
    "the same, where a batch would share one branch": ROW.replace("1,", "b,")
    + f"""{{ s = ReduceMean<keepdims=0>(x)  c = Greater(s, half)
        {branch("y", "p = MatMul(x, w)", "q = Neg(x)")} }}""",
    "a floor under the maximum, as in decibels": ROW.replace("1,", "b,")
    + "{ top = ReduceMax<keepdims=0>(x)  floor = Sub(top, half)  y = Clip(x, floor) }",
    "a branch in a branch": ROW
    + f"""{{ {SCORE} {
        branch(
            "y",
            f"h = MatMul(x, w)  z = MatMul(h, v)  d = Less(z, half) {INNER} p = Abs(u)",
            "q = Neg(x)",
        )
    } }}""",
    "a state on the second axis": """(float[1, 8] x, float[2, 1, 8] h) => (float[2, 1, 8] y) {
        a = Gather(h, first)  all = ReduceMean(a)  b = Add(x, all)  y = Mul(h, b) }""",
    "a scalar": on_a_table("y = ReduceMax<keepdims=0>(m)", "float y"),
    "a transposed product": on_a_table("u = Transpose(m)  y = MatMul(u, t)"),
    "an einsum": on_a_table('y = Einsum<equation="ij,kj">(m, t)'),
    "along the first axis": on_a_table(
        "s = Softmax<axis=0>(t)  a, b = Split<num_outputs=2>(s)  y = Concat<axis=0>(b, m, a)"
    ),
    "beside a constant": on_a_table("k = Reshape(v, table)  y = Concat<axis=1>(k, m)"),
    "a slice and a pad": on_a_table(
        "s = Slice(m, one, two)  p = Concat<axis=0>(one, zero, zero, two)  y = Pad(s, p)"
    ),
    "rows that the sample picks": on_a_table(
        "i = ArgMax<keepdims=0>(m)  a = Gather(t, i)  b = Gather(v, i)  y = Add(a, b)"
    ),
    "sizes of the sample": on_a_table(
        "s = Shape(m)  e = Expand(all, s)  r = Tile(e, table)  y = Reshape(r, row)"
    ),
}
ONE_BY_ONE = {
    "a kernel by style": STYLED + "y = Conv<pads=[1, 1, 1, 1]>(x, k) }",
    "the same, transposed": STYLED + "y = ConvTranspose<strides=[2, 2]>(x, k) }",
    "correlation with a template": """(float[1, 4, 6, 6] x, float[1, 4, 3, 3] z)
        => (float[1, 4, 4, 4] y) {
        k = Transpose<perm=[1, 0, 2, 3]>(z)  y = Conv<group=4>(x, k) }""",
    "a loop that the sample ends": ROW
    + """{ go = Less(first, three)
        y = Loop(three, go, x)<body=f(int64 i, bool c, float[1, 8] h) => (bool d, float[1, 8] u) {
        u = MatMul(h, w)  s = ReduceSum<keepdims=0>(u)  d = Greater(s, half) }> }""",
    "an operator with no rule": on_a_table("y = CumSum(m, first)"),
}


def batched(text, **ranges):
    source = graph(text, **WEIGHTS)
    samples = samples_for(source, 7)
    return source, samples, prepared(source, samples, **ranges)


def assert_same_as_alone(source, samples, ready, model):
    interface, alone = ready.interface, Session(source)
    assert interface.only_batch is None, interface.only_batch_reason
    together = Session(model)(join(interface.inputs, samples))
    for sample, row in zip(samples, split(interface.outputs, together, len(samples)), strict=True):
        assert relative_error(row["y"].ravel(), alone(sample)["y"].ravel()) < 1e-5


@pytest.mark.parametrize("case", AT_ONCE)
def test_the_whole_batch_is_computed_at_once(case):
    source, samples, ready = batched(AT_ONCE[case])
    assert_same_as_alone(source, samples, ready, ready.model)
    assert not {"If", "Loop"} & {node.op_type for node in nodes(ready.model.graph)}


@pytest.mark.parametrize("case", ONE_BY_ONE)
def test_a_node_runs_for_each_sample_in_a_loop_or_as_copies(case):
    source, samples, ready = batched(ONE_BY_ONE[case])
    assert_same_as_alone(source, samples, ready, ready.model)
    _declare(ready.model, ready.interface.inputs, len(samples))
    unrolled = edited(ready.model, unroll_samples)
    names = {node.name for node in unrolled.graph.node}
    assert names >= {f"y_node/step_{number}" for number in range(len(samples))}
    assert not any(name.startswith("each sample: ") and "/" not in name for name in names)
    assert_same_as_alone(source, samples, ready, unrolled)


def test_a_loop_that_ends_alike_on_all_the_data_still_ends_for_each_sample_alone():
    text = """(float[b, 8] x) => (float[b, 8] y) { go = Less(first, three)
        y = Loop(three, go, x)<body=f(int64 i, bool c, float[b, 8] h) => (bool d, float[b, 8] u) {
        u = MatMul(h, w)  a = Abs(u)  top = ReduceMax<keepdims=0>(a)  d = ENDS }> }"""
    source = graph(text.replace("ENDS", "Greater(top, least)"), least=F(1e-3), **WEIGHTS)
    samples = samples_for(source, 7)
    ready = prepared(source, samples)
    converged = {"x": samples[0]["x"] * F(1e-5)}
    assert_same_as_alone(source, [converged, *samples], ready, ready.model)
    assert not any("own run" in n for n in batched(text.replace("ENDS", "Less(i, three)"))[2].notes)


def test_a_state_comes_back_along_the_axis_on_which_it_went_in():
    ready = batched(AT_ONCE["a state on the second axis"])[2]
    assert ready.interface.outputs["y"].batch_axis == 1


def test_sizes_that_vary_are_not_written_in():
    source = graph(
        """(float[1, n, 8] x) => (float[?, ?] y) { t = Squeeze(x, zero)  all = ReduceMean(t)
        c = Sub(t, all)  u = Transpose(c)  g = MatMul(c, u)  y = Flatten<axis=0>(g) }""",
        **WEIGHTS,
    )
    ready = prepared(source, samples_for(source, 7, n=3), longest=9)
    assert_same_as_alone(source, samples_for(source, 4, n=9), ready, ready.model)


@pytest.mark.parametrize(
    "body",
    [
        SCORE + branch("y", "p = MatMul(x, w)", "q = MatMul(x, v)"),
        """go = Less(first, three)  last, y = Loop(three, go, x)
        <body=f(int64 i, bool c, float[1, 8] h) => (bool d, float[1, 8] u, float[8] o) {
        u = MatMul(h, w)  s = ReduceSum<keepdims=0>(u)  d = Greater(s, half)
        o = Squeeze(u, zero) }>""",
        "a = Abs(x)  top = ReduceMax<keepdims=0>(a)  c = Greater(top, half)"
        + branch("y", "p = MatMul(x, w)", "q = MatMul(x, v)"),
    ],
    ids=["branches of two shapes", "a result for each step", "a branch that every sample takes"],
)
def test_a_sample_that_decides_a_shape_keeps_the_batch_size_at_one(body):
    ready = batched(f"(float[1, 8] x) => (float[?, ?] y) {{ {body} }}")[2]
    assert ready.interface.only_batch == 1
