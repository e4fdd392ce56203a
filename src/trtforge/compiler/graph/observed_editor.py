"""The editor that a rewrite gets, which also knows what one run of the graph shows."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.graph.values import FLOAT, Node, Value, attribute, made_by
from trtforge.core.tensors import Array, Shape

ELEMENTWISE = {
    "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Identity",
    "LeakyRelu", "Mish", "Mul", "Pow", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh",
}  # fmt: skip


class ObservedEditor(Editor):
    """An `Editor` that knows the shapes and values of the tensors in one run of the graph.

    Args:
        seen: The graph and its run.
        opset: A graph with an older opset is converted to this one.
        growth: How many times larger the engine's batch is than the run's.
        skipped: The positions at which `wants` says no.
    """

    def __init__(
        self, seen: Observed, opset: int = 0, growth: float = 1, skipped: Collection[str] = ()
    ) -> None:
        super().__init__(seen.model, opset)
        self.seen, self.growth, self.skipped = seen, growth, skipped
        self.positions: dict[str, None] = {}
        """The positions that `wants` was asked about."""
        self.name_with("rewritten/", first=1)

    @cached_property
    def types(self) -> dict[str, int]:
        """The ONNX element type of each tensor, by name."""
        return self.seen.types

    @cached_property
    def shapes(self) -> dict[Value, Shape]:
        """The shape of each tensor in the run."""
        known = self.seen.shapes
        return {value: known[name] for name, value in self.by_name.items() if name in known}

    def fixed_sizes(self, value: Value) -> list[int]:
        """Return the sizes that a tensor has in every run, with 0 for a dynamic one."""
        found = self.seen.inferred.get(value.name)
        return [dim.dim_value for dim in found.type.tensor_type.shape.dim] if found else []

    def evaluate(self, values: Iterable[Value]) -> dict[Value, Array]:
        """Run the graph again, and return the values of these tensors."""
        wanted = {value.name: value for value in values}
        found = self.seen.values(wanted) if wanted else {}
        return {wanted[name]: array for name, array in found.items()}

    def wants(self, node: Node) -> bool:
        """Return whether to rewrite at this node, which the search decides for each position.

        A position is the size of the node's output image, or else a sample's whole shape.
        """
        shape = self.shapes[node.outputs[0]]
        position = "x".join(map(str, shape[2:] if len(shape) > 3 else shape[1:]))
        self.positions[position] = None
        return position not in self.skipped

    def source(self, value: Value, *operators: str) -> Node | None:
        """Return the node that makes a tensor, if it has one of these operators.

        An output has no source. A model's parts meet at outputs, so no rewrite may reach past one.
        """
        return None if value is None or value.is_graph_output() else made_by(value, *operators)

    def is_read_once(self, value: Value) -> bool:
        """Return whether one node reads a tensor's values, whichever read its shape."""
        readers = [node for node in self.readers(value) if node.op_type != "Shape"]
        return len(readers) == 1 and not value.is_graph_output()

    def is_float(self, value: Value) -> bool:
        """Return whether a tensor is fp32, as the weights that a rewrite adds are."""
        return self.type_of(value) == FLOAT

    def by_row(self, node: Node) -> bool:
        """Return whether a node is a matmul or a LayerNorm that works along the last axis alone."""
        if node.op_type == "LayerNormalization":
            last = -1, len(self.shapes[node.inputs[0]]) - 1
            return attribute(node, "axis", -1) in last and len(node.outputs) == 1
        return node.op_type == "MatMul" and len(self.shapes[node.inputs[1]]) == 2

    def feeding(self, last: Node, fits: Callable[[Node], bool]) -> list[Node]:
        """Return the nodes that fit and whose results reach nothing but `last`, in order."""
        region = {last: None}
        for node in reversed(self.graph):
            readers = self.readers(result := node.outputs[0])
            is_inside = readers and all(reader in region for reader in readers)
            if is_inside and not result.is_graph_output() and fits(node):
                region[node] = None
        return list(region)[:0:-1]

    def unscaled(self, value: Value) -> tuple[Value, float]:
        """Return the tensor behind one Mul or Div by a constant number, and the factor."""
        if node := self.source(value, "Mul", "Div"):
            left, right = node.inputs
            if factor := self.scalar(right):
                return left, factor if node.op_type == "Mul" else 1 / factor
            if node.op_type == "Mul" and (factor := self.scalar(left)):
                return right, factor
        return value, 1.0
