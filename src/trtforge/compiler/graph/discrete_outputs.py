"""The float tensors behind integer and boolean outputs. They show when a mismatch is a tie."""

from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.walk import activations, attribute, declared, downstream, producers
from trtforge.compiler.graph.widen import FLOAT, OTHER_FLOATS
from trtforge.core.records.origin import Origin
from trtforge.core.tensors import is_float

# These keep the elements of their input, in order.
TRANSPARENT = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def find_origins(model: ModelProto) -> dict[str, Origin]:
    """Return the origin of each output that is not a float, or is one only by a last cast."""
    graph, types = model.graph, edit.element_types(model)
    floats = {name for name, kind in types.items() if kind in (FLOAT, *OTHER_FLOATS)}
    inexact = downstream(graph, floats & activations(graph), stop_at=("Shape", "Size"))
    made_by = producers(graph)

    def before_casts(name: str) -> str:
        while name in floats and name in made_by and made_by[name].op_type in TRANSPARENT:
            name = made_by[name].input[0]
        return name

    def is_in_rounds(node: NodeProto) -> bool:
        """One long TopK, as it is written out for TensorRT."""
        first, *later = (made_by.get(name) for name in node.input)
        hidden = [each and made_by.get(each.input[0]) for each in later]
        kinds = [each and each.op_type for each in (first, *later, *hidden)]
        return kinds == ["TopK"] * len(node.input) + ["ScatterElements"] * len(later)

    def origin(name: str) -> Origin:
        node = made_by.get(name)
        if node is None or name not in inexact:
            return Origin(kind="exact")
        source = node.input[0]
        if node.op_type == "Cast" and before_casts(source) in floats:
            maker = made_by.get(before_casts(source))
            if maker and maker.op_type in ("Round", "Floor", "Ceil"):
                return Origin(kind="rounded", tensors=[maker.input[0]], rounding=maker.op_type)
            return Origin(kind="rounded", tensors=[source])
        if node.op_type in TRANSPARENT or node.op_type == "Not":
            return origin(before_casts(source))
        if node.op_type == "Concat" and is_in_rounds(node):
            return origin(source)
        if source in floats and node.op_type in ("ArgMax", "ArgMin", "TopK"):
            axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            return Origin(kind="index", tensors=[source], axis=axis)
        if source in floats and node.op_type in COMPARISONS:
            return Origin(kind="comparison", tensors=list(node.input))
        return Origin(kind="opaque")

    found = {}
    for value in graph.output:
        if not is_float(declared(value).dtype):
            found[value.name] = origin(value.name)
        elif (inner := before_casts(value.name)) not in floats:
            decision = origin(inner)
            found |= {value.name: decision} if decision.kind in ("index", "comparison") else {}
    return found
