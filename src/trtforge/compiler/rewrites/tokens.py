"""Where a model keeps one token of a sequence, skip the last layers' work on the others."""

from functools import partial

from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.draft import ELEMENTWISE, Draft, ints


def drop_unused_tokens(draft: Draft) -> None:
    """Where one token is picked, pick it before the layers that treat each token alone."""
    for pick in draft.nodes("Gather"):
        index = draft.constant(pick.input[1])
        if index is None or index.ndim or len(shape := draft.shapes.get(pick.input[0], ())) < 3:
            continue
        axis = attribute(pick, "axis", 0) % len(shape) - len(shape)  # Broadcasting counts back.
        has_others = axis < -1 and shape[axis] > 1
        region = draft.feeding(pick, partial(_by_token, draft, pick)) if has_others else []
        region_makes = {node.output[0] for node in region}
        if not any(node.op_type == "MatMul" for node in region):
            continue
        for node in region:
            inputs = list(node.input)
            for place, name in enumerate(inputs if node.op_type in ELEMENTWISE else inputs[:1]):
                sizes = draft.shapes.get(name, ())
                if name not in region_makes and len(sizes) >= -axis and sizes[axis] > 1:
                    inputs[place] = draft.add("Gather", name, ints(int(index)), axis=axis)
            draft.like(node, *inputs)
            draft.replace(node)
        draft.add("Squeeze", pick.input[0], ints(axis), name=pick.name)
        draft.replace(pick)


def _by_token(draft: Draft, pick: NodeProto, node: NodeProto) -> bool:
    same_tokens = draft.shapes.get(node.output[0], ())[:-1] == draft.shapes[pick.input[0]][:-1]
    return same_tokens and (node.op_type in ELEMENTWISE or draft.by_row(node))
