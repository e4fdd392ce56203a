"""The activation after a layer, which a rewrite moves with it so that the two stay one kernel."""

from typing import NamedTuple

from trtforge.compiler.graph.observed_editor import ELEMENTWISE, ObservedEditor
from trtforge.compiler.graph.values import Node, Value

LONGEST = 8  # Nodes, as in a GELU that is spelled out.


class Activation(NamedTuple):
    """The nodes that treat each value of a layer's result alike. There may be none."""

    layer: Node
    nodes: list[Node]

    @property
    def last(self) -> Node:
        """Its last node, or the layer if it has none."""
        return [self.layer, *self.nodes][-1]

    @property
    def result(self) -> Value:
        """The tensor that later layers read."""
        return self.last.outputs[0]

    @property
    def is_built_in(self) -> bool:
        """Whether TensorRT still fuses it where the layer reads or writes part of a buffer."""
        return [node.op_type for node in self.nodes] in ([], ["Relu"])

    def apply(self, op: ObservedEditor, y: Value) -> Value:
        """Stage the same activation of another tensor."""
        twins: dict[Value, Value] = {self.layer.outputs[0]: y}
        for node in self.nodes:
            twins[node.outputs[0]] = op.like(node, *(twins.get(x, x) for x in node.inputs))
        return twins[self.result]


def activation_after(op: ObservedEditor, layer: Node) -> Activation:
    """Return the longest activation of which nothing else reads any step but the last."""
    values, nodes, found = [layer.outputs[0]], list[Node](), list[Node]()
    while len(nodes) < LONGEST:
        readers = (node for x in values for node in op.readers(x) if node not in nodes)
        if not (node := next((each for each in readers if _follows(op, each, values)), None)):
            break
        nodes.append(node)
        if all(not x.is_graph_output() and {*op.readers(x)} <= {*nodes} for x in values):
            found = [*nodes]
        values.append(node.outputs[0])
    return Activation(layer, found)


def _follows(op: ObservedEditor, node: Node, values: list[Value]) -> bool:
    others = (x for x in node.inputs if x and x not in values)
    is_plain = node.op_type in ELEMENTWISE and node.op_type != "Cast"
    return is_plain and all(op.scalar(x) is not None for x in others)
