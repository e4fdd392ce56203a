"""The one graph of a model that generates: how it is put together, and cut into engines."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtforge.compiler.graph import edit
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
        _share_embedding(piece.graph)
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
    """Rotary positions come from a product over one value, which TF32 would round."""
    known = {value.name: value for value in model.graph.value_info}
    for node in (node for node in model.graph.node if node.op_type == "MatMul"):
        if node.input[1] in known:
            dims = known[node.input[1]].type.tensor_type.shape.dim
            node.op_type = "Mul" if len(dims) > 1 and dims[-2].dim_value == 1 else "MatMul"


def _share_embedding(graph: GraphProto) -> None:
    """A table that is also the head's weights becomes its left operand.

    Otherwise ONNX Runtime transposes it in every step, and TensorRT keeps a second copy.
    """
    made_by, nodes = producers(graph), []
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    tables &= {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        turned = made_by.get(node.input[1]) if node.op_type == "MatMul" else None
        if not (turned and turned.op_type == "Transpose" and turned.input[0] in tables):
            nodes.append(node)
            continue
        rest, rows, columns, product, flat, front, shape = (f"{node.name}/{n}" for n in range(7))
        graph.initializer.append(numpy_helper.from_array(np.array([-1]), rest))
        nodes += [
            helper.make_node("Flatten", node.input[:1], [rows], rows, axis=2),
            helper.make_node("Transpose", [rows], [columns], columns, perm=[1, 0]),
            helper.make_node("MatMul", [turned.input[0], columns], [product], node.name),
            helper.make_node("Transpose", [product], [flat], flat, perm=[1, 0]),
            helper.make_node("Shape", node.input[:1], [front], front, end=2),
            helper.make_node("Concat", [front, rest], [shape], shape, axis=0),
            helper.make_node("Reshape", [flat, shape], node.output, f"{node.name}/Reshape"),
        ]
    edit.set_nodes(graph, nodes)
    edit.prune(graph)


def opening(loop: Loop, given: str, opset: int) -> ModelProto:
    """The state in which one step reads the prompt and all but the last of the forced tokens."""
    nodes, length = list[NodeProto](), loop.prompt + loop.output
    constants: dict[str, np.ndarray] = {}

    def add(operator: str, *inputs: object, into: str = "", **attributes: Any) -> str:
        read = []
        for each in inputs:
            if not isinstance(each, str):
                constants[f"constant_{len(constants)}"] = np.asarray(each)
            read.append(each if isinstance(each, str) else next(reversed(constants)))
        into = into or f"{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, read, [into], into, **attributes))
        return into

    rows = add("Shape", given, end=1)

    def filled(value: object, *shape: int, into: str = "") -> str:
        return add(
            "Expand", value, add("Concat", rows, shape, axis=0) if shape else rows, into=into
        )

    if loop.start_token is None:
        prompt = names.IDS
        add("Sub", loop.prompt, add("ReduceSum", names.MASK, [1], keepdims=0), into=names.PADS)
    else:
        prompt = filled(loop.start_token, 1)
        filled(0, into=names.PADS)
    rest = filled(names.NO_TOKEN, loop.places + 2 - length)
    history = add("Concat", prompt, names.FORCED, rest, axis=1)
    add("Slice", history, [0], [loop.places + 1], [1], into=names.HISTORY)
    # No size here is a constant, since a rewrite that knew it would build it into the step.
    first = add("ReduceMin", names.PADS, keepdims=0)
    add("Range", first, length - 1, 1, into=names.SLOTS)
    add("Range", add("Add", add("Mul", first, 0), loop.output - 1), -1, -1, into=names.BACK)
    for name, shape in loop.caches.items():
        filled(np.float32(0), *shape[1:], into=name)
    ranks = {names.SLOTS: 1, names.HISTORY: 2, names.PADS: 1, names.BACK: 1}
    outputs = [
        helper.make_tensor_value_info(n, TensorProto.INT64, [None] * r) for n, r in ranks.items()
    ]
    outputs += [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * len(shape))
        for name, shape in loop.caches.items()
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "opening", [], outputs, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
