"""Questions about the tensors and nodes of a graph that is open in an `Editor`."""

from typing import Any

import onnx_ir as ir
from onnx import TensorProto

FLOAT, BOOL = TensorProto.FLOAT, TensorProto.BOOL
INT32, INT64 = TensorProto.INT32, TensorProto.INT64
END = 2**31 - 1  # As the end of a Slice, this takes the rest of the axis.

Node = ir.Node
Value = Any
"""A tensor of the graph. Where a new node takes one, a number, a list or an array will do."""


def attribute(node: Node, name: str, default: Any = None) -> Any:
    """Return the value of a node's attribute, or `default` if the node does not set it."""
    if (found := node.attributes.get(name)) is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def made_by(value: Value, *operators: str) -> Any:
    """Return the node that makes a tensor if it has one of these operators, and otherwise None."""
    node = value.producer() if isinstance(value, ir.Value) else None
    return node if node is not None and node.op_type in operators else None


def sizes(value: Value) -> list[int | None] | None:
    """Return a tensor's inferred shape, with None for a dynamic size, or None if it has no rank."""
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def fixed_shape(value: Value) -> list[int] | None:
    """Return a tensor's inferred shape if it is static, and otherwise None."""
    shape = sizes(value)
    return None if shape is None or None in shape else [size or 0 for size in shape]


def padded(inputs: Any, count: int) -> list[Value]:
    """Return `count` inputs of a node, with None for the optional ones that it leaves out."""
    return [*inputs, *[None] * count][:count]


def subgraphs(node: Node) -> list[ir.Graph]:
    """Return the body of a Loop or a Scan, or the branches of an If."""
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def readers_within(node: Node) -> list[tuple[Node, int]]:
    """Return each input of a node and of the nodes in its subgraphs, as a node and an index."""
    readers = [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]
    return [(reader, index) for reader in readers for index in range(len(reader.inputs))]
