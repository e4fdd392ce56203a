"""The graph editor: when its changes take effect, and what it leaves as it was."""

import numpy as np
import pytest
from graphs import graph, mlp, normal
from onnx.printer import to_text

from trtforge.compiler.graph import files
from trtforge.compiler.graph.editor import Editor, edit_in_place, edited
from trtforge.compiler.graph.session import Session


def relu_to_abs(op):
    for node in op.nodes("Relu"):
        op.replace(node, op.Abs(*node.inputs, name=node.name))


def test_a_pass_that_changes_nothing_gives_the_same_model():
    model = mlp()
    assert edited(model, lambda op: op.Neg(op.graph.inputs[0])) is model


def test_a_replacement_keeps_names_and_leaves_the_source_alone():
    model = mlp()
    new = edited(model, relu_to_abs)
    assert model == mlp()
    model.graph.node[1].op_type = "Abs"
    assert to_text(new) == to_text(model)


def test_editing_in_place_gives_the_same_graph_and_drops_unused_weights():
    def double_for_bias(op):
        (add,) = op.nodes("Add")
        op.replace(add, op.Mul(add.inputs[0], 2.0))

    model = mlp()
    edit_in_place(model, double_for_bias)
    assert model.graph == edited(mlp(), double_for_bias).graph
    assert "bias" not in {tensor.name for tensor in model.graph.initializer}


def test_a_pass_sees_the_graph_as_it_was_until_it_commits():
    op = Editor(mlp())
    relu_to_abs(op)
    assert [node.op_type for node in op.readers(op.by_name["hidden"])] == ["Relu"]
    op.commit()
    assert [node.op_type for node in op.readers(op.by_name["hidden"])] == ["Abs"]


@pytest.mark.parametrize("is_constant", [False, True])
def test_an_output_can_become_an_input_or_a_constant(is_constant):
    x = normal(2)
    model = graph("(float[2] x) => (float[2] y) { y = Relu(x) }")
    new = edited(model, lambda op: op.replace(*op.nodes(), x if is_constant else op.by_name["x"]))
    np.testing.assert_array_equal(Session(new)({"x": x})["y"], x)


def test_a_branch_that_reads_a_tensor_counts_as_its_if_and_follows_a_replacement():
    model = graph("""(float[2] x, bool c) => (float[2] y) { r = Relu(x)
        y = If<then_branch = a () => (float[2] t) { t = Neg(r) },
               else_branch = b () => (float[2] e) { e = Identity(x) }>(c) }""")
    op = Editor(model)
    assert op.only_reader(op.by_name["r"]).op_type == "If"
    feed = {"x": np.float32([-1, 2]), "c": np.array(True)}
    assert Session(edited(model, relu_to_abs))(feed)["y"].tolist() == [-1, -2]


def test_weights_that_were_left_on_disk_stay_there(tmp_path):
    w = normal(512, 512)
    text = "(float[n, 512] x) => (float[n, 512] y) { h = MatMul(x, w) y = Relu(h) }"
    op = Editor(files.load_lean(files.save(graph(text, w=w), tmp_path)))
    np.testing.assert_array_equal(op.weight(op.by_name["w"]), w)
    new = op.run(relu_to_abs).finish()
    assert new.ByteSize() < w.nbytes / 100
    np.testing.assert_array_equal(files.values(new.graph.initializer[0]), w)


def test_a_misspelled_method_is_not_taken_for_an_operator():
    with pytest.raises(AttributeError, match="replce"):
        Editor(mlp()).replce()
