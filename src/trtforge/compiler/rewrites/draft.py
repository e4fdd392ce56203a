"""A graph that is being rewritten, with what a rewrite needs to look up in it."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.normalize import at_least_opset, tidied
from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.graph.walk import attribute, consumers, declared_inputs, producers
from trtforge.core.tensors import Array, Arrays, Shape

END = 2**31 - 1  # Of a slice.
INTEGERS = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)
ELEMENTWISE = {
    "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Identity",
    "LeakyRelu", "Mish", "Mul", "Pow", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh",
}  # fmt: skip
STAY_FINITE = (
    "Add", "Cast", "Concat", "Expand", "Gather", "Identity", "Max", "Mul", "Reshape", "Slice",
    "Squeeze", "Sub", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
)  # fmt: skip


class Draft:
    """Look-ups show the graph as it was. Changes take effect in `finish`."""

    def __init__(self, seen: Observed, growth: float = 1) -> None:
        self.model = model = seen.model
        self._seen, self.growth = seen, growth
        self.readers = consumers(model.graph)
        self.outputs = {output.name for output in model.graph.output}
        """A model's parts meet at these, so no rewrite may reach past one."""
        self._made_by = producers(model.graph)
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._replacements: dict[str, list[NodeProto]] = {}
        self._staged: list[NodeProto] = []
        self._constants: Arrays = {}
        self._count = 0
        self.needs_opset = 0
        self.places: dict[str, None] = {}
        """Those that `wants` was asked about."""
        self.skipped: Collection[str] = ()

    def nodes(self, *operators: str) -> list[NodeProto]:
        """The nodes of these operators, in order."""
        return [node for node in self.model.graph.node if node.op_type in operators]

    def source(self, name: str, *operators: str) -> NodeProto | None:
        """The node that makes a tensor, if it is one of these and the tensor is no output."""
        node = None if name in self.outputs else self._made_by.get(name)
        return node if node and node.op_type in operators else None

    def constant(self, name: str) -> Array | None:
        """A weight's values, or None for any other tensor."""
        return numpy_helper.to_array(self._weights[name]) if name in self._weights else None

    def weight_shape(self, name: str) -> Shape:
        """A weight's shape, or an empty one for any other tensor."""
        return tuple(self._weights[name].dims) if name in self._weights else ()

    def is_private(self, name: str) -> bool:
        """One node reads it, and it is no output."""
        return len(self.readers[name]) == 1 and name not in self.outputs

    def is_float(self, name: str) -> bool:
        """Whether a tensor is fp32, as the weights that a rewrite adds are."""
        return self._seen.types.get(name) == TensorProto.FLOAT

    def by_row(self, node: NodeProto) -> bool:
        """Whether it is a product or a LayerNorm that works along the last axis alone."""
        if node.op_type == "LayerNormalization":
            last = -1, len(self.shapes[node.input[0]]) - 1
            return attribute(node, "axis", -1) in last and len(node.output) == 1
        return node.op_type == "MatMul" and len(self.shapes[node.input[1]]) == 2

    def feeding(self, last: NodeProto, fits: Callable[[NodeProto], bool]) -> list[NodeProto]:
        """The nodes that fit and whose results reach nothing but `last`, in order."""
        region = {last.output[0]: last}
        for node in reversed(self.model.graph.node):
            name, readers = node.output[0], self.readers[node.output[0]]
            only_region = readers and all(reader.output[0] in region for reader in readers)
            if only_region and name not in self.outputs and fits(node):
                region[name] = node
        return list(region.values())[:0:-1]

    def scalar(self, name: str) -> float | None:
        """The value of a weight that has only one."""
        single = name in self._weights and all(size == 1 for size in self._weights[name].dims)
        return float(numpy_helper.to_array(self._weights[name]).item()) if single else None

    def unscaled(self, name: str) -> tuple[str, float]:
        """The tensor behind one Mul or Div by a constant number, and the factor."""
        if node := self.source(name, "Mul", "Div"):
            left, right = node.input
            if factor := self.scalar(right):
                return left, factor if node.op_type == "Mul" else 1 / factor
            if node.op_type == "Mul" and (factor := self.scalar(left)):
                return right, factor
        return name, 1.0

    def lowest_fill(self, mask: str) -> float:
        """The lowest of the weights that a mask is made of. Minus infinity if it is not known."""
        left, seen, lowest = [mask], set[str](), 0.0
        while left:
            if (name := left.pop()) in seen or self._seen.types.get(name) in INTEGERS:
                continue
            seen.add(name)
            if node := self.source(name, *STAY_FINITE):
                left += filter(None, node.input)
            else:
                weight = self.constant(name)
                lowest = min(lowest, -np.inf if weight is None else float(weight.min(initial=0)))
        return lowest

    @property
    def shapes(self) -> dict[str, Shape]:
        """Every tensor's shape in one run."""
        return self._seen.shapes

    def fixed_sizes(self, name: str) -> list[int]:
        """A tensor's sizes, with 0 for any that can vary."""
        value = self._seen.inferred.get(name)
        return [dim.dim_value for dim in value.type.tensor_type.shape.dim] if value else []

    @property
    def only_batch_varies(self) -> bool:
        """Whether every other axis of every input is fixed."""
        ports = declared_inputs(self.model).values()
        return all(isinstance(d, int) or d == "batch" for port in ports for d in port.dims or ())

    def values(self, names: Iterable[str]) -> Arrays:
        """Some tensors' values in one run."""
        return self._seen.values(names)

    def wants(self, node: NodeProto) -> bool:
        """Whether to rewrite here. A place is an image's size, or else a sample's whole shape."""
        shape = self.shapes[node.output[0]]
        self.places[place := "x".join(map(str, shape[2:] if len(shape) > 3 else shape[1:]))] = None
        return place not in self.skipped

    def add(self, operator: str, *inputs: str | Array, name: str = "", **attributes: Any) -> str:
        """Stage a node for the next `replace`, and return its output. Arrays become weights."""
        names = [x if isinstance(x, str) else self._weight(x) for x in inputs]
        result = self._fresh(operator)
        self._staged.append(
            helper.make_node(operator, names, [result], name or result, **attributes)
        )
        return result

    def like(self, node: NodeProto, *inputs: str | Array, **changes: Any) -> str:
        """Stage a node with this one's operator, name and attributes."""
        own = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        return self.add(node.op_type, *inputs, name=node.name, **own | changes)

    def replace(self, node: NodeProto) -> None:
        """Put the staged nodes in a node's place. The last of them makes its output."""
        self._staged[-1].output[0] = node.output[0]
        self._replacements[node.output[0]], self._staged = self._staged, []

    def make_weight(self, name: str, values: Array) -> None:
        """Put a weight in the place of the node that makes this tensor."""
        self._replacements[name], self._constants[name] = [], values

    def finish(self) -> ModelProto | None:
        """The new graph, or None if nothing was replaced."""
        if not self._replacements:
            return None
        model = at_least_opset(self.model, self.needs_opset)
        graph = model.graph
        edit.set_nodes(
            graph, [new for n in graph.node for new in self._replacements.get(n.output[0], [n])]
        )
        graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in self._constants.items())
        edit.prune(graph)
        return tidied(model)

    def _weight(self, array: Array) -> str:
        self._constants[name := self._fresh("constant")] = np.ascontiguousarray(array).reshape(
            array.shape
        )
        return name

    def _fresh(self, stem: str) -> str:
        self._count += 1
        name = f"rewritten/{stem}_{self._count}"
        return self._fresh(stem) if name in self._made_by or name in self._weights else name


def ints(*values: int) -> Array:
    """A list of sizes or axes, as ONNX takes one."""
    return np.array(values, np.int64)


def multiply_in_parts(draft: Draft, node: NodeProto, weight: Array, parts: int) -> None:
    """Stage a MatMul by a matrix as the sum of shorter ones, which are one batched product."""
    (length, columns), x = weight.shape, node.input[0]
    rows = draft.add("Reshape", x, ints(-1, parts, length // parts))
    apart = draft.add("Transpose", rows, perm=[1, 0, 2])
    products = draft.like(node, apart, weight.reshape(parts, -1, columns))
    unflatten(draft, draft.add("ReduceSum", products, ints(0)), x, columns)


def unflatten(draft: Draft, rows: str, origin: str, columns: int) -> None:
    """Stage giving rows of so many columns the leading axes of the tensor that they came from."""
    sizes = draft.add("Concat", draft.add("Shape", origin, end=-1), ints(columns), axis=0)
    draft.add("Reshape", rows, sizes)
