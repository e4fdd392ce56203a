"""Ragged tensors, whose shape depends on the inputs' values, and the nodes that cause them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.walk import (
    SHAPE_READERS,
    activations,
    downstream,
    nodes,
    reads,
    subgraphs,
)

SELECTORS = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# The inputs whose values set the shape of a node's result.
SHAPE_SETTERS = {
    "ConstantOfShape": (0,), "Expand": (1,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2),
    "Reshape": (1,), "Resize": (2, 3), "Slice": (1, 2, 3, 4), "Split": (1,), "Tile": (1,),
    "TopK": (1,),
}  # fmt: skip
SCATTERS = {"ScatterElements", "ScatterND"}


@dataclass
class Flow:
    """Which of a graph's tensors depend on the data, in their values or in their sizes."""

    values: set[str]
    """The tensors that depend on the inputs' values, and not merely on some shape."""
    ragged: set[str] = field(default_factory=set)
    selectors: set[str] = field(default_factory=set)
    """The nodes that turn values into a shape. No engine can run one."""


def with_bodies(node: NodeProto) -> list[NodeProto]:
    """Return a node, and those in its loop or its branches."""
    return [node, *(inner for body in subgraphs(node) for inner in nodes(body))]


def reshapes_by_step(node: NodeProto, sources: Iterable[str] | None = None) -> bool:
    """Return whether a node is a loop in which the step's number, or its state, sets a shape.

    With `sources`, it asks that of those tensors of the loop's body instead.
    """
    for body in subgraphs(node):  # A branch has no inputs.
        moving = activations(body) if sources is None else downstream(body, sources, SHAPE_READERS)
        if any(_setters(inner) & moving for inner in nodes(body)):
            return True
    return False


def _setters(node: NodeProto) -> set[str]:
    positions = SHAPE_SETTERS.get(node.op_type, ())
    return {name for position, name in enumerate(node.input) if position in positions}


def trace_flow(model: ModelProto, opaque: Collection[str] = ()) -> Flow:
    """Trace which tensors depend on the data. The results of `opaque` nodes always do."""
    graph, shapes = model.graph, edit.inferred(model)
    flow, counts = Flow({value.name for value in graph.input}), set[str]()
    named = {dim.dim_param for v in graph.input for dim in v.type.tensor_type.shape.dim} - {""}

    def is_settled(name: str) -> bool:
        tensor = shapes[name].type.tensor_type if name in shapes else None
        dims = tensor.shape.dim if tensor and tensor.HasField("shape") else None
        return dims is not None and all(d.dim_value or d.dim_param in named for d in dims)

    for node in graph.node:
        read, made = {*reads(node)}, {name for name in node.output if name}
        setters = _setters(node)
        if node.op_type in SHAPE_READERS and node.name not in opaque:
            counts |= made if read & flow.ragged else set()
            continue
        is_fed = bool(read & flow.values or read & counts)
        selects = is_fed and any(each.op_type in SELECTORS for each in with_bodies(node))
        if selects := selects or bool(setters & flow.values):
            flow.selectors.add(node.name)
        shaped_by = {node.input[0]} if node.op_type in SCATTERS else read
        if selects or setters & counts or shaped_by & flow.ragged:
            flow.ragged.update(name for name in made if not is_settled(name))
        if selects or node.name in opaque or read & flow.values:
            flow.values |= made
        elif read & counts:
            counts |= made
    return flow


def selected_outputs(model: ModelProto, flow: Flow) -> set[str]:
    """Return the outputs that are ragged, or that hold what suppression left, padded to a size."""
    kept = (
        name
        for node in model.graph.node
        if any(each.op_type == "NonMaxSuppression" for each in with_bodies(node))
        for name in node.output
    )
    return {value.name for value in model.graph.output} & (
        flow.ragged | downstream(model.graph, kept)
    )
