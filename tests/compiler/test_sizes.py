"""Batch sizes baked into constants, sizes that a model does not take, and empty inputs."""

import numpy as np
import pytest
from graphs import graph, ints, normal
from served import TASKS

from trtforge import TrtforgeError

W, STEPS = normal(8, 8, scale=0.35), normal(24, 6, 8)


def head(batch, out="6, 8"):
    return f"(float[{batch}, 6, 8] x) => (float[{batch}, {out}] y)"


def recurrent(operator, batch, rows):
    gates, state = {"GRU": 3, "LSTM": 4}[operator] * 8, "h0, h0" if operator == "LSTM" else "h0"
    extra = ", linear_before_reset=1" if operator == "GRU" else ""
    body = f"""{{ t = Transpose<perm=[1, 0, 2]>(x)
        s = {operator}<hidden_size=8{extra}>(t, w, r, "", "", {state})
        q = Squeeze(s, one)  y = Transpose<perm=[1, 0, 2]>(q) }}"""
    weights = {"w": normal(1, gates, 8, scale=0.3), "r": normal(1, gates, 8, seed=1, scale=0.3)}
    return graph(head(batch) + body, **weights, h0=normal(1, 1, 8).repeat(rows, 1), one=ints(1))


BAKED = {
    "a state for one sample": recurrent("LSTM", "batch", 1),
    "a state for a fixed batch of three": recurrent("GRU", 3, 3),
    "a class token": graph(
        head("batch", "7, 8") + "{ c = Concat<axis=1>(token, x)  y = MatMul(c, w) }",
        token=normal(1, 1, 8),
        w=W,
    ),
    "heads merged into the batch, behind the time": graph(
        head(1) + """{ t = Transpose<perm=[1, 0, 2]>(x)  h = Reshape(t, apart)  m = MatMul(h, w)
        j = Reshape(m, together)  y = Transpose<perm=[1, 0, 2]>(j) }""",
        apart=ints(6, 2, 4),
        together=ints(6, 1, 8),
        w=W[:4, :4],
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", BAKED)
def test_a_constant_is_made_to_follow_the_batch(project, case):
    rows = project.configure(batch_sizes=[1, 4]).give(BAKED[case], x=STEPS).run().values()
    assert [row["status"] for row in rows] == ["passed"] * 2, [row["reason"] for row in rows]
    assert "Constants that had a batch size" in " ".join(
        project.results()["models"]["net"]["notes"]
    )


def test_the_nearest_sizes_that_run_are_named(project):
    text = """(float[b, 1, height, width] x) => (float[b, 1, height, width] y) {
        small = MaxPool<kernel_shape=[32, 32], strides=[32, 32]>(x)
        large = Resize(small, "", scales)  y = Add(x, large) }"""
    project.give(graph(text, scales=np.float32([1, 1, 32, 32])), x=normal(12, 1, 64, 64))
    with pytest.raises(TrtforgeError, match=r'"height" at 100\. Use 96 or 128\.') as raised:
        project.model(shapes={"height": [32, 64, 100], "width": 64}).until("dataset")
    assert '"width"' not in str(raised.value)


def test_a_recurrent_layer_of_any_length_may_be_upsampled(project):
    text = """(float[b, time, 8] x) => (float[b, 8, twice] y) { t = Transpose<perm=[1, 0, 2]>(x)
        s = GRU<hidden_size=8, linear_before_reset=1>(t, w, r)  q = Squeeze(s, one)
        a = Transpose<perm=[1, 2, 0]>(q)  y = Resize<mode="linear">(a, "", scales) }"""
    weights = {"w": normal(1, 24, 8, scale=0.3), "r": normal(1, 24, 8, seed=1, scale=0.3)}
    project.give(graph(text, **weights, one=ints(1), scales=np.float32([1, 1, 2])), x=STEPS)
    row = project.model(shapes={"time": [2, 6, 40]}).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]


def test_an_axis_may_be_empty(project):
    text = """(float[b, 1, 8] x, float[b, past, 8] cache)
        => (float[b, 1, 8] y, float[b, n, 8] all) {
        new = MatMul(x, w)  all = Concat<axis=1>(cache, new)  y = ReduceMean(all, one) }"""
    project.give(graph(text, w=W, one=ints(1)), x=STEPS[:, :1], cache=STEPS[:, 1:])
    row = project.model(shapes={"past": {"min": 0, "opt": 5, "max": 9}}).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    assert project.read("engines/net/fp16/4/manifest.json")["shapes"]["cache"][0] == [4, 0, 8]


PAST = graph("""(float[b, 1, 8] x, float[b, past, 8] cache) => (float[b, n, 8] y) {
    y = Concat<axis=1>(cache, x) }""")


@pytest.mark.parametrize("sizes", [[1, 8, 16], [0, 8, 16], 8])
def test_an_empty_axis_cannot_stand_for_the_sizes_that_shapes_asks_for(project, sizes):
    project.give(PAST, x=STEPS[:, :1], cache=STEPS[:, :0]).model(shapes={"past": sizes})
    with pytest.raises(
        TrtforgeError, match=r'axis 1 of "cache" is to have the size 8, but it is e'
    ):
        project.until("dataset")


def test_two_names_of_one_axis_may_not_have_different_sizes(project):
    project.give(PAST, x=STEPS[:, :1], cache=STEPS[:, 1:])
    project.model(shapes={"past": [1, 8, 16], "cache:1": [1, 8, 16]}).until("dataset")
    assert project.read("dataset/net/dataset.json")["inputs"]["cache"]["max_shape"] == [1, 16, 8]
    with pytest.raises(TrtforgeError, match='are both axis 1 of "cache"'):
        project.model(shapes={"past": [1, 8, 16], "cache:1": 4}).until("dataset")


@pytest.mark.parametrize("task", ["embedding", "ranking"])
def test_the_inputs_of_a_text_may_not_have_different_sizes(project, task):
    shapes = {"input_ids:1": [16, 32, 64], "attention_mask:1": [16, 32, 128]}
    with pytest.raises(TrtforgeError, match=r'"attention_mask:1" asks for .* 16, 32 and 128, but'):
        TASKS[task](project).model(task=task, shapes=shapes).until("dataset")


def test_coordinates_are_not_computed_in_16_bits(project):
    """In fp16 the index of a table of 5,000 rows would be off by up to two."""
    text = """(float[b, 8] x) => (float[b, 8, 8] y) {
        scaled = Mul(x, size)  index = Cast<to=7>(scaled)
        rows = Gather(table, index)  y = MatMul(rows, w) }"""
    model = graph(text, size=np.float32(4999), table=normal(5000, 8), w=W)
    row = project.give(model, x=np.random.default_rng(0).random((24, 8), "f")).run()["fp16", 4]
    assert row["status"] == "passed", row["reason"]
    assert '"scaled_node"' in " ".join(row["notes"])


def test_a_size_that_runs_is_found_however_far_it_lies(project):
    text = "(float[b, 1, steps] x) => (float[b, 1, frames] y) { y = Conv(x, w) }"
    project.give(graph(text, w=normal(1, 1, 400)), x=normal(12, 1, 2000))
    with pytest.raises(TrtforgeError, match=r'"steps" at 1\. Use 400\.'):
        project.model(shapes={"steps": [1, 2000, 2000]}).until("dataset")
