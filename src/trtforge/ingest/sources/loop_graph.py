"""The one graph of a model that generates: how it is put together, and cut into engines."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx import ModelProto, helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.editor import Editor, edit_in_place
from trtforge.compiler.graph.values import FLOAT, INT64, Value, made_by
from trtforge.compiler.graph.walk import producers
from trtforge.runtime.drivers.loop import record as names
from trtforge.runtime.drivers.loop.record import Loop


def joined(pieces: Mapping[str, ModelProto]) -> ModelProto:
    """Graphs that read each other's outputs by name, as one. What passes stays an output."""
    whole = ModelProto(ir_version=max(piece.ir_version for piece in pieces.values()))
    graph, opsets = whole.graph, dict[str, int]()
    graph.name = "generation"
    for prefix, piece in pieces.items():
        _multiply_outer_products(piece)
        edit_in_place(piece, _share_embedding)
        ports = {value.name for value in (*piece.graph.input, *piece.graph.output)}
        inner = [*producers(piece.graph), *(tensor.name for tensor in piece.graph.initializer)]
        edit.rename(piece.graph, {name: prefix + name for name in inner if name not in ports})
        for node in piece.graph.node:
            node.name = prefix + node.name
        known = {value.name for value in (*graph.input, *graph.output)}
        graph.input.extend(value for value in piece.graph.input if value.name not in known)
        graph.output.extend(piece.graph.output)
        graph.node.extend(piece.graph.node)
        while piece.graph.initializer:
            graph.initializer.add().CopyFrom(piece.graph.initializer.pop())
        whole.functions.extend(piece.functions)
        opsets |= {each.domain: each.version for each in piece.opset_import}
    whole.opset_import.extend(helper.make_opsetid(*each) for each in opsets.items())
    edit.forget_shapes(whole)
    return whole


def _multiply_outer_products(model: ModelProto) -> None:
    """Rotary positions come from a matmul over one value, which TF32 would round."""
    known = {value.name: value for value in model.graph.value_info}
    for node in (node for node in model.graph.node if node.op_type == "MatMul"):
        if node.input[1] in known:
            dims = known[node.input[1]].type.tensor_type.shape.dim
            node.op_type = "Mul" if len(dims) > 1 and dims[-2].dim_value == 1 else "MatMul"


def _share_embedding(op: Editor) -> None:
    """Make an embedding table that is also the head's weights the head's left operand.

    Otherwise ONNX Runtime transposes it in every step, and TensorRT keeps a second copy.
    """
    tables = {node.inputs[0] for node in op.nodes("Gather")} & {*op.graph.initializers.values()}
    for node in op.nodes("MatMul"):
        x, turned = node.inputs[0], made_by(node.inputs[1], "Transpose")
        if turned and turned.inputs[0] in tables:
            op.visit(node)
            columns = op.Transpose(op.Flatten(x, axis=2), perm=[1, 0])
            rows = op.Transpose(op.like(node, turned.inputs[0], columns), perm=[1, 0])
            shape = op.Concat(op.Shape(x, end=2), [-1], axis=0)
            op.replace(node, op.Reshape(rows, shape, name=f"{node.name}/Reshape"))


def opening(loop: Loop, given: str, opset: int) -> ModelProto:
    """Return the graph of the state in which one step reads the prompt and the forced tokens.

    The step leaves out the last forced token. The caller declares the inputs, of which `given` is
    one that has a row for each sample.
    """
    op, length = Editor.blank("opening", opset), loop.prompt + loop.output
    rows = op.Shape(ir.val(given), end=1)

    def filled(value: Value, *shape: int, into: str | None = None) -> Value:
        return op.Expand(value, op.Concat(rows, shape, axis=0) if shape else rows, into=into)

    if loop.start_token is None:
        prompt, count = ir.val(names.IDS), op.ReduceSum(ir.val(names.MASK), [1], keepdims=0)
        pads = op.Sub(loop.prompt, count, into=names.PADS)
    else:
        prompt, pads = filled(loop.start_token, 1), filled(0, into=names.PADS)
    rest = filled(names.NO_TOKEN, loop.places + 2 - length)
    tokens = op.Concat(prompt, ir.val(names.FORCED), rest, axis=1)
    history = op.Slice(tokens, [0], [loop.places + 1], [1], into=names.HISTORY)
    # No size here is a constant, since a rewrite that knew it would build it into the step.
    first = op.ReduceMin(pads, keepdims=0)
    slots = op.Range(first, length - 1, 1, into=names.SLOTS)
    back = op.Range(op.Add(op.Mul(first, 0), loop.output - 1), -1, -1, into=names.BACK)
    for value, rank in ((slots, 1), (history, 2), (pads, 1), (back, 1)):
        op.add_output(value, INT64, rank)
    for name, shape in loop.caches.items():
        op.add_output(filled(0.0, *shape[1:], into=name), FLOAT, len(shape))
    return op.finish()
