"""The bodies of If, Loop and Scan are lowered as the rest of a graph is."""

import numpy as np
import pytest
from graphs import graph, ints, normal, prepared, samples_for

from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import nodes
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.settings import LowerSettings
from trtforge.core.errors import UnsupportedError
from trtforge.core.samples import Sample, SampleSet
from trtforge.core.tensors import relative_error

F = np.float32
WEIGHTS = {
    "w": normal(16, 16, scale=0.25),
    "v": normal(16, 16, seed=1, scale=0.2),
    "steps": np.int64(5),
    "many": np.int64(3000),
    "forever": np.int64(2**63 - 1),
    "yes": True,
    "tiny": F(1e-3),
    "ten": F(10),
    "most": F(100),
    "one": ints(1),
}
ROWS = "(float[b, 16] x) => (float[b, 16] y)"
FLAGGED = "(float[b, 16] x, bool flag) => (float[b, 16] y)"
# Both branches use the same names, as ONNX allows.
BRANCH = """If(flag)<then_branch=a() => (float[b, 16] p) { m = MatMul(x, w)  p = Tanh(m) },
    else_branch=b() => (float[b, 16] p) { m = MatMul(x, v)  p = Relu(m) }>"""


def loop(body, count="steps", ends="d = Identity(c)"):
    return f"""y = Loop({count}, yes, x)<body=f(int64 i, bool c, float[b, 16] h)
        => (bool d, float[b, 16] u) {{ {body}  {ends} }}>"""


# Each: the graph, and one sample's multiply-adds.
BODIES = {
    "branch": (FLAGGED + f"{{ y = {BRANCH} }}", 256),
    "loop": (ROWS + f"{{ {loop('m = MatMul(h, w)  u = Tanh(m)')} }}", 5 * 256),
    "branch in a loop": (FLAGGED + f"{{ {loop(f'r = {BRANCH}  u = Add(r, h)')} }}", 5 * 256),
    "scan, backward along the second axis": (
        """(float[b, 7, 16] x) => (float[b, 7, 16] y) { first = ReduceMean<keepdims=0>(x, one)
        last, y = Scan(first, x)<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        scan_input_directions=[1], body=f(float[b, 16] h, float[b, 16] t)
        => (float[b, 16] u, float[b, 16] o) {
        s = Add(h, t)  m = MatMul(s, w)  u = Tanh(m)  o = MatMul(u, v) }> }""",
        7 * 512,
    ),
}


def lowering(text, folder, precision="fp16", **settings):
    source = graph(text, **WEIGHTS)
    flag = {"flag": np.array(True)} if "flag" in text else {}
    samples = [sample | flag for sample in samples_for(source, 4)]
    ready, calibration = prepared(source, samples), SampleSet(folder).write(map(Sample, samples))
    settings = LowerSettings(precision=precision, **settings)
    return Lowering(ready.model, ready.interface, calibration, settings, {})


def error(low, lowered, **changes):
    feed = next(low.feeds()) | changes
    return relative_error(emulator(lowered.model)(feed)["y"], Session(low.source)(feed)["y"])


@pytest.mark.parametrize("case", BODIES)
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 3e-3), ("bf16", 3e-2)])
def test_a_network_in_a_body_is_lowered_and_counted(case, precision, limit, tmp_path):
    low = lowering(BODIES[case][0], tmp_path, precision)
    lowered = low.lower()
    assert (lowered.shares.multiply_adds, lowered.shares.work) == ({precision: 1}, BODIES[case][1])
    assert 0 < error(low, lowered) < limit


def test_a_branch_that_no_sample_takes_stays_exact(tmp_path):
    low = lowering(BODIES["branch"][0], tmp_path)
    lowered = low.lower()
    assert error(low, lowered, flag=np.array(False)) == 0
    assert 'what no calibration sample runs in "y_node"' in " ".join(lowered.notes)


def test_a_value_that_overflows_only_at_a_late_step_stays_in_fp32(tmp_path):
    body = "g = Mul(h, ten)  u = MatMul(g, w)"
    low = lowering(
        ROWS.replace("y)", "y, float[b, 16] z)") + f"{{ z = MatMul(x, v) {loop(body)} }}", tmp_path
    )
    assert error(low, low.lower()) < 3e-3


def test_a_long_running_sum_keeps_its_small_terms(tmp_path):
    body = "m = MatMul(x, w)  s = Mul(m, tiny)  u = Add(h, s)"
    low = lowering(ROWS + f"{{ {loop(body, 'many')} }}", tmp_path)
    lowered = low.lower()
    assert lowered.shares.multiply_adds == {"fp16": 1}
    assert error(low, lowered) < 3e-3


def test_a_hazard_is_followed_out_of_a_body(tmp_path):
    body = "s = Sin(angle)  m = MatMul(s, w)  u = Add(h, m)"
    low = lowering(ROWS + f"{{ angle = Mul(x, most)  {loop(body)} }}", tmp_path)
    assert "angle_node" in low.needing_digits
    assert error(low, low.lower()) < 3e-3


def test_a_loop_that_only_convergence_ends_is_refused_with_its_reason(tmp_path):
    ends = "a = Abs(u)  top = ReduceMax<keepdims=0>(a)  d = Greater(top, tiny)"
    body = "m = MatMul(h, w)  u = Div(m, ten)"
    with pytest.raises(UnsupportedError, match='never let them end: "y_node"'):
        lowering(ROWS + f"{{ {loop(body, 'forever', ends)} }}", tmp_path).lower()
    bounded = lowering(ROWS + f"{{ {loop(body, 'steps', ends)} }}", tmp_path).lower()
    assert bounded.shares.multiply_adds == {"fp16": 1}


def test_a_node_in_a_body_can_be_kept_by_name_and_so_can_the_whole_body(tmp_path):
    text = BODIES["scan, backward along the second axis"][0]
    lowered = lowering(text, tmp_path, keep_fp32=["MatMul_o"]).lower()
    assert sorted(lowered.shares.multiply_adds.values()) == [0.5, 0.5]
    with pytest.raises(UnsupportedError, match="Nothing in the model would be fp16"):
        lowering(text, tmp_path, keep_fp32=["last_node"]).lower()


@pytest.mark.parametrize(("dims", "is_fixed"), [("b, 1, 16", True), ("b, n, 16", False)])
def test_a_branch_that_fixed_sizes_decide_is_taken(dims, is_fixed):
    text = f"""(float[{dims}] x) => (float[b, 16] y) {{
        shape = Shape(x)  size = Gather(shape, one)  c = Equal(size, one)
        y = If(c)<then_branch=a() => (float[b, 16] p) {{ p = Squeeze(x, one) }},
                  else_branch=b() => (float[b, 16] q) {{ q = ReduceSum<keepdims=0>(x, one) }}> }}"""
    model = normalized(graph(text, **WEIGHTS))[0]
    assert ([node.op_type for node in nodes(model.graph)] == ["Squeeze"]) == is_fixed
    x = normal(2, 1 if is_fixed else 3, 16)
    np.testing.assert_allclose(Session(model)({"x": x})["y"], x.sum(1), rtol=1e-5)
