"""The float tensors behind integer and boolean outputs. They show when a mismatch is a tie."""

from typing import Literal

from onnx import ModelProto
from pydantic import BaseModel

from trtforge.graph import edit
from trtforge.graph.walk import activations, attribute, declared, downstream, producers
from trtforge.graph.widen import FLOAT, OTHER_FLOATS
from trtforge.tensors import is_float

# These keep the elements of their input, in order.
TRANSPARENT = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


class Witness(BaseModel):
    kind: Literal["index", "comparison", "rounded", "exact", "opaque"]
    """`exact` depends on no float at all, and `opaque` on floats in a way we do not follow."""
    tensors: list[str] = []
    axis: int = 0


def find_witnesses(model: ModelProto) -> dict[str, Witness]:
    """One for each output that is not a float."""
    graph, types = model.graph, edit.element_types(model)
    floats = {name for name, kind in types.items() if kind in (FLOAT, *OTHER_FLOATS)}
    inexact = downstream(graph, floats & activations(graph), stop_at=("Shape", "Size"))
    made_by = producers(graph)

    def witness(name: str) -> Witness:
        node = made_by.get(name)
        if node is None or name not in inexact:
            return Witness(kind="exact")
        source = node.input[0]
        if node.op_type == "Cast" and source in floats:
            return Witness(kind="rounded")
        if node.op_type in TRANSPARENT:
            return witness(source)
        if source in floats and node.op_type in ("ArgMax", "ArgMin", "TopK"):
            axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            return Witness(kind="index", tensors=[source], axis=axis)
        if source in floats and node.op_type in COMPARISONS:
            return Witness(kind="comparison", tensors=list(node.input))
        return Witness(kind="opaque")

    return {v.name: witness(v.name) for v in graph.output if not is_float(declared(v).dtype)}
