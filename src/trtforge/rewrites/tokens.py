"""Where a model keeps one token of a sequence, skip the last layers' work on the others."""

from onnx import NodeProto, helper

from trtforge.graph.walk import attribute
from trtforge.rewrites.draft import Draft, ints

ELEMENTWISE = {
    "Add", "Cast", "Div", "Erf", "Gelu", "Identity", "Mul", "Pow", "Relu", "Sigmoid", "Sqrt", "Sub",
    "Tanh",
}  # fmt: skip


def drop_unused_tokens(draft: Draft) -> None:
    """Where one token is picked, pick it before the layers that treat each token alone."""
    for pick in draft.nodes("Gather"):
        index = draft.constant(pick.input[1])
        if index is None or index.ndim or len(shape := draft.shapes.get(pick.input[0], ())) < 3:
            continue
        axis = attribute(pick, "axis", 0) % len(shape) - len(shape)  # Broadcasting counts back.
        region = _region(draft, pick) if axis < -1 and shape[axis] > 1 else []
        region_makes = {node.output[0] for node in region}
        if not any(node.op_type == "MatMul" for node in region):
            continue
        for node in region:
            inputs = list(node.input)
            for place, name in enumerate(inputs if node.op_type in ELEMENTWISE else inputs[:1]):
                sizes = draft.shapes[name]
                if name not in region_makes and len(sizes) >= -axis and sizes[axis] > 1:
                    inputs[place] = draft.add("Gather", name, ints(int(index)), axis=axis)
            own = {item.name: helper.get_attribute_value(item) for item in node.attribute}
            draft.add(node.op_type, *inputs, name=node.name, **own)
            draft.replace(node)
        draft.add("Squeeze", pick.input[0], ints(axis), name=pick.name)
        draft.replace(pick)


def _region(draft: Draft, pick: NodeProto) -> list[NodeProto]:
    """The nodes that treat each token alone, and whose results reach nothing but the pick."""
    graph = draft.model.graph
    outputs, region = {output.name for output in graph.output}, {pick.output[0]: pick}
    for node in reversed(graph.node):
        name, readers = node.output[0], draft.readers[node.output[0]]
        only_region = readers and all(reader.output[0] in region for reader in readers)
        if only_region and name not in outputs and _by_token(draft, node, pick):
            region[name] = node
    return list(region.values())[1:]


def _by_token(draft: Draft, node: NodeProto, pick: NodeProto) -> bool:
    if draft.shapes.get(node.output[0], ())[:-1] != draft.shapes[pick.input[0]][:-1]:
        return False
    if node.op_type == "MatMul":
        return len(draft.shapes[node.input[1]]) == 2
    if node.op_type == "LayerNormalization":
        return attribute(node, "axis", -1) == -1 and len(node.output) == 1
    return node.op_type in ELEMENTWISE
