"""Looking through a graph, its subgraphs included."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, defs, helper

from trtforge.core.errors import TrtforgeError

SHAPE_READERS = {"Shape", "Size"}


@dataclass(frozen=True)
class Declared:
    """An input or output as the graph declares it. An open size is its name, or None."""

    dtype: np.dtype
    dims: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        dims = ", ".join("?" if dim is None else str(dim) for dim in self.dims or ())
        return f"{self.dtype} [{dims}]"


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield a graph, and every graph nested in it."""
    yield graph
    for node in graph.node:
        for child in subgraphs(node):
            yield from graphs(child)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the bodies of a loop, or the branches of an If."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield every node, nested ones too."""
    return (node for each in graphs(graph) for node in each.node)


def reads(node: NodeProto) -> list[str]:
    """Return the tensors that a node uses, through its subgraphs too."""
    inner = [name for child in subgraphs(node) for each in nodes(child) for name in each.input]
    inner += [output.name for child in subgraphs(node) for output in child.output]
    return [name for name in (*node.input, *inner) if name]


def producers(graph: GraphProto) -> dict[str, NodeProto]:
    """Return, for each tensor, the node that makes it."""
    return {name: node for node in graph.node for name in node.output if name}


def consumers(graph: GraphProto) -> dict[str, list[NodeProto]]:
    """Return, for each tensor, the nodes that read it."""
    found = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            found[name].append(node)
    return found


def downstream(graph: GraphProto, start: Iterable[str], stop_at: Iterable[str] = ()) -> set[str]:
    """Return the tensors computed from `start`, not through the operators in `stop_at`."""
    reached, barriers = set(start), set(stop_at)
    for node in graph.node:
        if node.op_type not in barriers and reached.intersection(reads(node)):
            reached.update(name for name in node.output if name)
    return reached


def activations(graph: GraphProto) -> set[str]:
    """Return the tensors that depend on the values of the inputs, not merely on their shapes."""
    return downstream(graph, (value.name for value in graph.input), SHAPE_READERS)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of a node's attribute."""
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def opset(model: ModelProto) -> int:
    """Return the version of ONNX's own operators that a model uses, or 0 for none."""
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def is_standard(node: NodeProto) -> bool:
    """Return whether a node is one of ONNX's own operators."""
    return node.domain in ("", "ai.onnx") and defs.has(node.op_type)


def describe(node: NodeProto) -> str:
    """Return a node's name and operator, as messages give them."""
    return f'"{node.name or node.output[0]}" ({node.op_type})'


def declared_inputs(model: ModelProto) -> dict[str, Declared]:
    """Return the inputs that a caller must give, without weights that are listed as inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {v.name: declared(v) for v in model.graph.input if v.name not in weights}


def declared(value: ValueInfoProto) -> Declared:
    """Return a tensor's type and shape. Raise for anything but a tensor of real numbers."""
    tensor = value.type.tensor_type
    if not tensor.elem_type or helper.tensor_dtype_to_np_dtype(tensor.elem_type).kind in "Oc":
        raise TrtforgeError(
            f'"{value.name}" is not a tensor of real numbers, and TensorRT has no other kind.',
            "Export the model with strings, sequences and maps handled outside it.",
        )
    dims = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Declared(dtype, dims if tensor.HasField("shape") else None)
