"""The float tensors behind integer and boolean outputs. They show when a mismatch is a tie."""

from onnx import ModelProto

from trtforge.graph import edit
from trtforge.graph.origin import Origin
from trtforge.graph.walk import activations, attribute, declared, downstream, producers
from trtforge.graph.widen import FLOAT, OTHER_FLOATS
from trtforge.tensors import is_float

# These keep the elements of their input, in order.
TRANSPARENT = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def find_origins(model: ModelProto) -> dict[str, Origin]:
    """One for each output that is not a float."""
    graph, types = model.graph, edit.element_types(model)
    floats = {name for name, kind in types.items() if kind in (FLOAT, *OTHER_FLOATS)}
    inexact = downstream(graph, floats & activations(graph), stop_at=("Shape", "Size"))
    made_by = producers(graph)

    def origin(name: str) -> Origin:
        node = made_by.get(name)
        if node is None or name not in inexact:
            return Origin(kind="exact")
        source = node.input[0]
        if node.op_type == "Cast" and source in floats:
            return Origin(kind="rounded")
        if node.op_type in TRANSPARENT:
            return origin(source)
        if source in floats and node.op_type in ("ArgMax", "ArgMin", "TopK"):
            axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            return Origin(kind="index", tensors=[source], axis=axis)
        if source in floats and node.op_type in COMPARISONS:
            return Origin(kind="comparison", tensors=list(node.input))
        return Origin(kind="opaque")

    return {v.name: origin(v.name) for v in graph.output if not is_float(declared(v).dtype)}
