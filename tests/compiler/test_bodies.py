"""The bodies of If, Loop and Scan are lowered as the rest of a graph is."""

import numpy as np
import pytest
from graphs import graph, ints, normal, prepared, samples_for

from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.split import known_refusals
from trtforge.compiler.graph.walk import nodes
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.settings import LowerSettings
from trtforge.core.errors import UnsupportedError
from trtforge.core.samples import Sample, SampleSet
from trtforge.core.tensors import relative_error
from trtforge.evaluate.search.sensitivity import Sensitivity

F = np.float32
WEIGHTS = {
    "w": normal(16, 16, scale=0.25),
    "v": normal(16, 16, seed=1, scale=0.2),
    "steps": np.int64(5),
    "many": np.int64(3000),
    "forever": np.int64(2**63 - 1),
    "yes": True,
    "start": np.int32(0),
    "unit": np.int32(1),
    "tiny": F(1e-3),
    "ten": F(10),
    "most": F(100),
    "zero": ints(0),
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
    "loop with no state": (
        """(float[b, 5, 16] x) => (float[b, 5, 16] y) { z = Loop(steps, "")<body=f(int64 i, bool c)
        => (bool d, float[b, 16] o) { d = Identity(c)  t = Gather<axis=1>(x, i)  o = MatMul(t, w) }>
        y = Transpose<perm=[1, 0, 2]>(z) }""",
        5 * 256,
    ),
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


@pytest.mark.parametrize("seed", range(8))
def test_a_scan_of_a_fixed_length_is_unrolled_along_any_axis_and_in_any_direction(seed):
    first, second, out, way_out, *ways = np.random.default_rng(seed).integers(0, 2, 6).tolist()
    model = graph(
        f"""(float[3, 3, 16] x, float[3, 3, 16] z) => (float[3, 16] last, float[3, 3, 16] y) {{
        mean = ReduceMean<keepdims=0>(x, one)
        last, y = Scan(mean, x, z)<num_scan_inputs=2, scan_input_axes=[{first}, {second - 3}],
        scan_input_directions={ways}, scan_output_axes=[{out - 3 * (seed % 2)}],
        scan_output_directions=[{way_out}], body=f(float[3, 16] h, float[3, 16] s, float[3, 16] t)
        => (float[3, 16] u, float[3, 16] o)
        {{ m = MatMul(h, w) u = Add(m, s) o = Mul(u, t) }}> }}""",
        **WEIGHTS,
    )
    plain, feed = normalized(model)[0], {"x": normal(3, 3, 16), "z": normal(3, 3, 16, seed=1)}
    assert "Scan" not in {node.op_type for node in plain.graph.node}
    for name, expected in Session(model)(feed).items():
        np.testing.assert_allclose(Session(plain)(feed)[name], expected, atol=1e-5)


def test_a_scan_that_is_too_long_to_unroll_has_its_body_lowered(tmp_path, monkeypatch):
    monkeypatch.setattr("trtforge.compiler.graph.loops.MOST_UNROLLED_NODES", 20)
    text, work = BODIES["scan, backward along the second axis"]
    lowered = (low := lowering(text, tmp_path)).lower()
    assert "Scan" in {node.op_type for node in lowered.model.graph.node}
    assert (lowered.shares.multiply_adds, lowered.shares.work) == ({"fp16": 1}, work)
    assert 0 < error(low, lowered) < 3e-3


def test_repair_ranks_the_layers_inside_a_loop(tmp_path):
    body = "m = MatMul(h, w)  high = Add(m, most)  back = Sub(high, most)  u = Tanh(back)"
    low = lowering(ROWS + f"{{ {loop(body)} }}", tmp_path)
    assert Sensitivity(low, list(low.feeds())).ranking()[0][0] == "Add_high"


def test_the_network_that_a_setting_chooses_leaves_its_branch(tmp_path):
    source = graph(BODIES["branch"][0], **WEIGHTS)
    model = lowering(BODIES["branch"][0], tmp_path).source
    assert [node.op_type for node in model.graph.node] == ["MatMul", "Tanh", "If"]
    for feed in ({"x": normal(3, 16), "flag": np.array(flag)} for flag in (True, False)):
        np.testing.assert_array_equal(Session(model)(feed)["y"], Session(source)(feed)["y"])


def test_a_setting_is_frozen_where_its_other_branch_needs_other_sizes():
    text = """(float[b, n] x, bool flag) => (float[b, 16] y) { y = If(flag)<
        then_branch=a() => (float[b, 16] p) { p = MatMul(x, w) },
        else_branch=b() => (float[b, 16] q) { q = MatMul(x, short) }> }"""
    source = graph(text, **WEIGHTS, short=normal(8, 16))
    ready = prepared(source, [s | {"flag": np.array(False)} for s in samples_for(source, 5, n=8)])
    assert (ready.interface.frozen, [*ready.interface.inputs]) == ({"flag": False}, ["x"])
    assert [node.op_type for node in ready.model.graph.node] == ["MatMul"]


def test_a_branch_that_the_data_does_not_take_is_batched_too():
    text = """(float[1, 16] x, bool flag) => (float[1, 16] y) { y = If(flag)<
        then_branch=a() => (float[1, 16] p) { p = MatMul(x, w) },
        else_branch=b() => (float[1, 16] q) { top = ReduceMax(x)  q = Sub(x, top) }> }"""
    source, x = graph(text, **WEIGHTS), normal(3, 16)
    ready = prepared(source, [s | {"flag": np.array(True)} for s in samples_for(source, 5)])
    found = Session(ready.model)({"x": x, "flag": np.array(False)})["y"]
    np.testing.assert_array_equal(found, x - x.max(1, keepdims=True))


def scripted(steps, read, join):
    """A recurrent cell as TorchScript exports it, which appends each state to a list."""
    return f"""(float[b, {steps}, 16] x) => (float[b, {steps}, 16] y) {{
        shape = Shape(x)  length = Gather(shape, one)  count = Squeeze(length)
        first = ReduceMean<keepdims=0>(x, one)  none = SequenceEmpty<dtype=1>()
        all, last = Loop(count, yes, none, first)<body=f(int64 i, bool c, seq(float) so_far,
            float[b, 16] h) => (bool d, seq(float) more, float[b, 16] u) {{
            d = Identity(yes)  {read}  s = Add(h, t)  m = MatMul(s, w)  u = Tanh(m)
            item = {"Identity(u)" if join else "Unsqueeze(u, one)"}
            more = SequenceInsert(so_far, item) }}>
        y = ConcatFromSequence<axis=1, new_axis={join}>(all) }}"""


PICKED = "t = Gather<axis=1>(x, i)"
SLICED = """at = Unsqueeze(i, zero)  end = Add(at, one)  cut = Slice(x, at, end, one)
    t = Squeeze(cut, one)"""
SCRIPTED = {
    "stacked, of any length": (scripted("n", PICKED, 1), True),
    "concatenated": (scripted(5, PICKED, 0), False),
    "sliced by the step's number": (scripted(5, SLICED, 1), False),
    "sliced, with a length that only the data fixes": (scripted("n", SLICED, 0), False),
}


@pytest.mark.parametrize("case", SCRIPTED)
def test_a_loop_that_fills_a_list_or_slices_stays_in_the_engine(case):
    text, stays_a_loop = SCRIPTED[case]
    source = graph(text, **WEIGHTS)
    model = prepared(source, samples_for(source, 5, n=5), 9 if stays_a_loop else None).model
    assert known_refusals(model) == set()
    assert any(node.op_type == "Loop" for node in model.graph.node) == stays_a_loop
    feed = {"x": normal(3, 8 if stays_a_loop else 5, 16)}
    assert relative_error(Session(model)(feed)["y"], Session(source)(feed)["y"]) < 1e-6


KERAS = """(float[b, n, 16] x) => (float[n, b, 16] y) {
    shape = Shape(x)  sizes = Gather(shape, one)  size = Squeeze(sizes)  length = Cast<to=6>(size)
    go = Less(start, length)  first = ReduceMean<keepdims=0>(x, one)
    at, last, same, kernel, y = Loop("", go, start, first, length, w)<body=f(int64 i, bool c,
        int32 t, float[b, 16] h, int32 end, float[?, ?] k)
        => (bool d, int32 next, float[b, 16] u, int32 end2, float[?, ?] k2, float[b, 16] o) {
        row = Gather<axis=1>(x, t)  s = Add(h, row)  m = MatMul(s, k)  u = Tanh(m)  o = Identity(u)
        next = Add(t, unit)  a = Cast<to=1>(next)  z = Cast<to=1>(end)  d = Less(a, z)
        end2 = Identity(end)  k2 = Identity(k) }> }"""


@pytest.mark.parametrize(("start", "length"), [(0, 1), (0, 6), (2, 6)])
def test_a_keras_loop_gets_a_trip_count_and_reads_its_weights_as_weights(start, length):
    source = graph(KERAS, **WEIGHTS | {"start": np.int32(start)})
    model, feed = normalized(source)[0], {"x": normal(3, length, 16)}
    (node,) = (node for node in model.graph.node if node.op_type == "Loop")
    assert node.input[0] and len(node.input) == 4
    np.testing.assert_array_equal(Session(model)(feed)["y"], Session(source)(feed)["y"])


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


def test_a_limit_on_the_steps_is_seen_in_the_if_that_torchscript_writes_for_and(tmp_path):
    def ends(second):
        return f"""top = ReduceMax<keepdims=0>(u)  wide = Greater(top, tiny)
        d = If(wide)<then_branch=a() => (bool p) {{ p = Less({second}) }},
                     else_branch=b() => (bool q) {{ q = Not(yes) }}>"""

    body = "m = MatMul(h, w)  u = Div(m, ten)"
    bounded = lowering(ROWS + f"{{ {loop(body, 'forever', ends('i, steps'))} }}", tmp_path).lower()
    assert bounded.shares.multiply_adds == {"fp16": 1}
    with pytest.raises(UnsupportedError, match="never let them end"):
        lowering(ROWS + f"{{ {loop(body, 'forever', ends('top, most'))} }}", tmp_path).lower()


def test_a_node_in_a_body_can_be_kept_by_name_and_so_can_the_whole_body(tmp_path, monkeypatch):
    monkeypatch.setattr("trtforge.compiler.graph.loops.MOST_UNROLLED_NODES", 20)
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
