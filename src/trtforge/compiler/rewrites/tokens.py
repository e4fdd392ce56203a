"""Where a model keeps one token of a sequence, skip the last layers' work on the others."""

from functools import partial

from trtforge.compiler.graph.observed_editor import ELEMENTWISE, ObservedEditor
from trtforge.compiler.graph.values import Node, attribute
from trtforge.compiler.rewrites import rewrite


@rewrite("tokens", order=110, size_sensitive=True)
def drop_unused_tokens(op: ObservedEditor) -> None:
    """Where one token is picked, pick it before the layers that treat each token alone."""
    for pick in op.nodes("Gather"):
        index = op.weight(pick.inputs[1])
        if index is None or index.ndim or len(shape := op.shapes.get(pick.inputs[0], ())) < 3:
            continue
        axis = attribute(pick, "axis", 0) % len(shape) - len(shape)  # Broadcasting counts back.
        has_others = axis < -1 and shape[axis] > 1
        region = op.feeding(pick, partial(_by_token, op, pick)) if has_others else []
        region_makes = {node.outputs[0] for node in region}
        if not any(node.op_type == "MatMul" for node in region):
            continue
        for node in region:
            inputs = list(node.inputs)
            for position, x in enumerate(inputs if node.op_type in ELEMENTWISE else inputs[:1]):
                sizes = op.shapes.get(x, ())
                if x not in region_makes and len(sizes) >= -axis and sizes[axis] > 1:
                    inputs[position] = op.Gather(x, [int(index)], axis=axis)
            op.replace(node, op.like(node, *inputs))
        op.replace(pick, op.Squeeze(pick.inputs[0], [axis], name=pick.name))


def _by_token(op: ObservedEditor, pick: Node, node: Node) -> bool:
    same_tokens = op.shapes.get(node.outputs[0], ())[:-1] == op.shapes[pick.inputs[0]][:-1]
    return same_tokens and (node.op_type in ELEMENTWISE or op.by_row(node))
