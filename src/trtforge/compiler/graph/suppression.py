"""Stopping suppression once it has found as many boxes as the graph goes on to keep.

torchvision suppresses among tens of thousands of boxes, and then keeps the first few hundred.
"""

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.values import Node, Value, attribute, made_by, padded, subgraphs
from trtforge.core.tensors import Array


def limit_suppression(op: Editor) -> None:
    """Lower the limit of each NonMaxSuppression of whose result a Slice keeps the first rows."""
    for node in op.nodes("Slice"):
        x, start, end, axis, step = padded(node.inputs, 5)
        is_head = _is_just(op, start, 0) and (axis is None or _is_just(op, axis, 0))
        if is_head and (step is None or _is_just(op, step, 1)):
            most = _constant(op, end)
            if most is not None and most[0] > 0:
                _limit(op, x, int(most[0]))


def _limit(op: Editor, value: Value, most: int) -> None:
    node: Node | None = value.producer()
    if node is None or len(value.uses()) + value.is_graph_output() != 1:
        return
    first, second, third = padded(node.inputs, 3)
    if node.op_type == "If":
        for branch in subgraphs(node):
            _limit(op, branch.outputs[value.index()], most)
    elif node.op_type == "NonMaxSuppression":
        if (own := _constant(op, third)) is not None and own[0] > most:
            op.set_input(node, 2, op.tensor([most], f"{node.name}/limit"))
    elif (
        node.op_type in ("Cast", "Identity")
        or (node.op_type == "Gather" and attribute(node, "axis", 0) == 1)
        or (node.op_type == "Squeeze" and _is_just(op, second, 1, -1))
    ):
        _limit(op, first, most)


def _constant(op: Editor, value: Value) -> Array | None:
    while node := made_by(value, "Identity", "Unsqueeze"):
        value = node.inputs[0]
    weight = op.weight(value)
    return None if weight is None else np.ravel(weight)


def _is_just(op: Editor, value: Value, *wanted: int) -> bool:
    values = _constant(op, value)
    return values is not None and values.size == 1 and values[0] in wanted
