"""What an expansion is written with."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from trtforge.core.tensors import Array

FUSED = "com.microsoft"
FLOAT, INT32, INT64, BOOL = (
    TensorProto.FLOAT,
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.BOOL,
)
END = 2**31 - 1  # Of a slice.
MOST_FOLDED = 1024

Value = Any
"""A tensor of the graph. Where a node takes one, a number, a list or an array will do."""
Expansion = Callable[..., Any]
"""From a builder and a node's inputs to its outputs, or to None to leave the node as it is."""
Registry = dict[tuple[str, str], list[Expansion]]
E = TypeVar("E", bound=Expansion)

EXACT: Registry = defaultdict(list)
TO_FLOATS: Registry = defaultdict(list)
"""These leave out the rounding of a quantised graph, and so change its outputs."""


def expands(*operators: str, domain: str = "", into: Registry = EXACT) -> Callable[[E], E]:
    """Register an expansion for some operators."""

    def register(function: E) -> E:
        for operator in operators:
            into[domain, operator].append(function)
        return function

    return register


class Builder:
    """`op.Add(x, 1.0)` makes a node. Every float is fp32 here, because graphs are widened first."""

    def __init__(
        self,
        node: ir.Node,
        model: ir.Model,
        large: Mapping[str, TensorProto],
        taken: set[str | None],
    ) -> None:
        """`taken` holds the names of the graph's tensors, and gains those that are made here."""
        self.node, self.model, self._large, self._taken = node, model, large, taken
        self.nodes: list[ir.Node] = []

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return functools.partial(self.make, operator)

    def make(
        self, operator: str, *inputs: Value, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> Value:
        """A new node's output, or a tuple of them."""
        given = [None if each is None else self.tensor(each) for each in inputs]
        known = {name: value for name, value in attributes.items() if value is not None}
        name = f"{self.node.name}/{operator}_{len(self.nodes)}"
        while f"{name}/0" in self._taken:  # An earlier expansion left a node of this name.
            name += "+"
        self._taken.add(f"{name}/0")
        node = ir.node(operator, given, known, domain=domain, num_outputs=outputs, name=name)
        for number, output in enumerate(node.outputs):
            output.name = f"{name}/{number}"
        self.nodes.append(node)
        return node.outputs[0] if outputs == 1 else tuple(node.outputs)

    def tensor(self, value: Value) -> ir.Value:
        """Anything that can be an input, as a tensor of the graph."""
        if isinstance(value, ir.Value):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.make("Constant", value=ir.tensor(array))

    def attribute(self, name: str, default: Any = None) -> Any:
        """One of the node's."""
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def attributes(self, *but: str) -> dict[str, Any]:
        """The node's, to hand on to another."""
        return {name: each for name, each in self.node.attributes.items() if name not in but}

    def wants(self, *numbers: int) -> bool:
        """Whether anything reads one of these outputs of the node."""
        asked = [each for number, each in enumerate(self.node.outputs) if number in numbers]
        return any(each.uses() or each.is_graph_output() for each in asked)

    def constant(self, value: Value) -> Array | None:
        """The values of a weight, or of a small tensor that is computed from weights alone."""
        if not isinstance(value, ir.Value):
            return None if value is None else np.asarray(value)
        if value.name in self._large:
            return numpy_helper.to_array(self._large[value.name or ""])
        if value.const_value is not None:
            return value.const_value.numpy()
        node, shape = value.producer(), fixed_shape(value)
        if node is None or node.domain or shape is None or math.prod(shape) > MOST_FOLDED:
            return None
        feed = {}
        for each in filter(None, node.inputs):
            feed[each.name] = array = self.constant(each)
            if array is None:
                return None
        if node.op_type in ("If", "Loop", "Scan") or node.op_type.startswith("Random"):
            return None
        from onnx.reference import ReferenceEvaluator

        proto = helper.make_graph([ir.serde.serialize_node(node)], "one", [], [])
        evaluator: Any = ReferenceEvaluator(proto, opsets={"": self.model.opset_imports[""]})
        return np.asarray(evaluator.run([value.name], feed)[0])

    def size(self, x: Value, axis: int) -> Value:
        """The size of one axis as the graph runs, in a list of one."""
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def count(self, x: Value, axis: int) -> Value:
        """0, 1, 2 and so on, up to the size of one axis."""
        return self.Range(0, self.Squeeze(self.size(x, axis)), 1)

    def plus(self, x: Value, *terms: Value) -> Value:
        """A sum of which any term but the first may be absent."""
        return functools.reduce(self.Add, (each for each in terms if each is not None), x)


def made_by(value: Value, *operators: str) -> Any:
    """The node that makes a tensor, if it is one of these."""
    node = value.producer() if isinstance(value, ir.Value) else None
    return node if node is not None and node.op_type in operators else None


def sizes(value: Value) -> list[int | None] | None:
    """A tensor's shape, with None for each size that is not fixed. None if its rank is unknown."""
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def fixed_shape(value: Value) -> list[int] | None:
    """A tensor's shape, if none of its sizes can vary."""
    shape = sizes(value)
    return None if shape is None or None in shape else [size or 0 for size in shape]


def padded(inputs: Any, count: int) -> list[Value]:
    """A node's inputs, with None for the optional ones that it leaves out."""
    return [*inputs, *[None] * count][:count]
