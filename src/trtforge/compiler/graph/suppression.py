"""Stopping suppression once it has found as many boxes as the graph goes on to keep.

torchvision suppresses among tens of thousands of boxes, and then keeps the first few hundred.
"""

from collections import Counter

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from trtforge.compiler.graph.walk import attribute, graphs, nodes, subgraphs
from trtforge.core.tensors import Array


def limit_suppression(model: ModelProto) -> None:
    """The first rows of its result are the same whatever its limit, if that is no lower."""
    every = list(graphs(model.graph))
    weights = {tensor.name: tensor for graph in every for tensor in graph.initializer}
    made_by = {name: node for node in nodes(model.graph) for name in node.output}
    uses = Counter(name for node in nodes(model.graph) for name in node.input)
    uses.update(output.name for graph in every for output in graph.output)

    def constant(node: NodeProto, index: int, default: int | None = None) -> Array | None:
        name = [*node.input, "", "", "", ""][index]
        if not name and default is not None:
            return np.array([default])
        if (maker := made_by.get(name)) and maker.op_type in ("Identity", "Unsqueeze"):
            return constant(maker, 0)
        return numpy_helper.to_array(weights[name]).ravel() if name in weights else None

    def is_just(values: Array | None, *wanted: int) -> bool:
        return values is not None and values.size == 1 and values[0] in wanted

    def limit(name: str, most: int) -> None:
        if (node := made_by.get(name)) is None or uses[name] != 1:
            return
        if node.op_type == "If":
            for branch in subgraphs(node):
                limit(branch.output[[*node.output].index(name)].name, most)
        elif node.op_type == "NonMaxSuppression":
            if (own := constant(node, 2)) is not None and own[0] > most:
                node.input[2] = f"{node.name}/limit"
                model.graph.initializer.append(
                    numpy_helper.from_array(np.array([most]), node.input[2])
                )
        elif (
            node.op_type in ("Cast", "Identity")
            or (node.op_type == "Gather" and attribute(node, "axis", 0) == 1)
            or (node.op_type == "Squeeze" and is_just(constant(node, 1), 1, -1))
        ):
            limit(node.input[0], most)

    for node in (node for node in model.graph.node if node.op_type == "Slice"):
        start, end, axis, step = (constant(node, i, d) for i, d in enumerate((None, None, 0, 1), 1))
        if (
            is_just(start, 0)
            and is_just(axis, 0)
            and is_just(step, 1)
            and end is not None
            and end[0] > 0
        ):
            limit(node.input[0], int(end[0]))
