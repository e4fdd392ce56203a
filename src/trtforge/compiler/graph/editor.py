"""The graph editor, on onnx_ir, with which conversions, expansions, rewrites and lowering work.

A pass is a function that takes an `Editor`, by custom called `op`, and changes the graph with it.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto, helper

from trtforge.compiler.graph import edit, files, walk
from trtforge.compiler.graph.values import Node, Value, attribute, fixed_shape, subgraphs
from trtforge.core.tensors import Array, Shape

MOST_FOLDED = 1024
Pass = Callable[["Editor"], None]


def edited(model: ModelProto, *passes: Pass, opset: int = 0, infer: bool = False) -> ModelProto:
    """Return a new model with the passes applied, or the same model if they change nothing."""
    op = Editor(model, opset, infer).run(*passes)
    return op.finish() if op.changed else model


def edit_in_place(model: ModelProto, *passes: Pass) -> list[str]:
    """Apply the passes to the model itself, which copies no weights, and return their notes."""
    op = Editor(model).run(*passes)
    if op.changed:
        op.write_back()
    return op.notes


class Editor:
    """An ONNX graph that is open for editing. Its large weights stay in the source model.

    `op.Add(x, 1.0)` makes a node, and likewise for every operator. A new node is staged until the
    next change to the graph, such as `replace` or `set_input`, which gives it its position.

    Args:
        model: The source, which only `write_back` changes.
        opset: A source with an older opset is converted to this one.
        infer: Whether to give every value the `dtype` and `shape` that ONNX can infer.
    """

    node: Node
    """The node that `visit` was last given."""

    def __init__(self, model: ModelProto, opset: int = 0, infer: bool = False) -> None:
        self._source, self._stored = model, {each.name: each for each in model.graph.initializer}
        bare, self._large = files.skeleton(model)
        self.changed = walk.opset(bare) < opset
        if self.changed:
            bare = edit.with_opset(bare, opset)
            needed = helper.find_min_ir_version_for(bare.opset_import, ignore_unknown=True)
            bare.ir_version = max(bare.ir_version, needed)
        files.mark_as_external(bare, self._large)
        self._bare = edit.with_inferred_shapes(bare) if infer else bare
        self.model = ir.from_proto(self._bare)
        self.graph = self.model.graph
        self.notes: list[str] = []
        """Sentences that tell the user what was changed."""
        self.by_name = ir.convenience.create_value_mapping(self.graph)
        self._owners = {body: n for n in self.graph.all_nodes() for body in subgraphs(n)}
        self._staged: list[Node | ir.Value] = []
        self._replacements: list[tuple[Node, list[Node | ir.Value], dict[Value, Value]]] = []
        self.name_with("")

    @classmethod
    def blank(cls, name: str, opset: int) -> "Editor":
        """Open an empty graph."""
        graph, imports = onnx.GraphProto(name=name), [helper.make_opsetid("", opset)]
        return cls(ModelProto(ir_version=10, opset_import=imports, graph=graph))

    # Reading the graph.

    def nodes(self, *operators: str, nested: bool = False) -> list[Node]:
        """Return the nodes with these operators, or all nodes. `nested` adds those of subgraphs."""
        found = self.graph.all_nodes() if nested else self.graph
        return [node for node in found if not operators or node.op_type in operators]

    def readers(self, value: Value) -> list[Node]:
        """Return the node of each use of a tensor. A Loop or an If stands for uses in its body."""
        found = []
        for node, _ in value.uses():
            while node.graph is not value.graph and node.graph in self._owners:
                node = self._owners[node.graph]
            if node.graph is not None:
                found.append(node)
        return found

    def only_reader(self, value: Value) -> Node | None:
        """Return the node that reads a tensor, if that is its only use and it is no output."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and not value.is_graph_output() else None

    def is_used(self, value: Value) -> bool:
        """Return whether a node reads a tensor, or it is an output."""
        return value.is_graph_output() or bool(self.readers(value))

    @functools.cached_property
    def types(self) -> dict[str, int]:
        """The ONNX element type of each tensor of the source, by name."""
        return edit.element_types(self._bare)

    def type_of(self, value: Value) -> int:
        """Return the ONNX element type that a tensor has in the source, or 0 if it is unknown."""
        return self.types.get(value.name, 0) if value else 0

    def weight(self, value: Value) -> Array | None:
        """Return the values of a weight, or None for any other tensor."""
        if value is None or value.const_value is None:
            return None
        stored = self._stored.get(value.name) if value.graph is self.graph else None
        return value.const_value.numpy() if stored is None else files.values(stored)

    def weight_shape(self, value: Value) -> Shape:
        """Return the shape of a weight without reading it, or () for any other tensor."""
        return value.const_value.shape.numpy() if value and value.is_initializer() else ()

    def scalar(self, value: Value) -> float | None:
        """Return the number in a weight of one element, or None for any other tensor."""
        weight = self.weight(value) if math.prod(self.weight_shape(value)) == 1 else None
        return None if weight is None else float(weight.item())

    def constant(self, value: Value) -> Array | None:
        """Return the values of a weight, or of a small tensor that is computed from weights."""
        if not isinstance(value, ir.Value):
            return None if value is None else np.asarray(value)
        if value.const_value is not None:
            return self.weight(value)
        node, shape = value.producer(), fixed_shape(value)
        if node is None or node.domain or shape is None or math.prod(shape) > MOST_FOLDED:
            return None
        feed = {}
        for each in filter(None, node.inputs):
            feed[each.name] = array = self.constant(each)
            if array is None:
                return None
        if subgraphs(node) or node.op_type.startswith("Random"):
            return None
        return self.computed(value, feed)

    def computed(self, value: Value, feed: Mapping[Any, Array | None]) -> Array:
        """Return the values of a tensor, given those of its producer's inputs by name."""
        from onnx.reference import ReferenceEvaluator

        proto = helper.make_graph([ir.serde.serialize_node(value.producer())], "one", [], [])
        evaluator: Any = ReferenceEvaluator(proto, opsets={"": self.model.opset_imports[""]})
        return np.asarray(evaluator.run([value.name], feed)[0])

    # Working on one node at a time, as an expansion does.

    def visit(self, node: Node) -> None:
        """Make this the current node, name new nodes after it, and drop any staged ones."""
        self.node, self._staged = node, []
        self.name_with(f"{node.name}/")

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return the value of one of the current node's attributes."""
        return attribute(self.node, name, default)

    def attributes(self, *but: str) -> dict[str, Any]:
        """Return the current node's attributes except those named, to hand on to a new node."""
        return {name: each for name, each in self.node.attributes.items() if name not in but}

    def needs_output(self, *numbers: int) -> bool:
        """Return whether any of these outputs of the current node is used."""
        return any(self.is_used(v) for n, v in enumerate(self.node.outputs) if n in numbers)

    # Making nodes.

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(f"{type(self).__name__} has no attribute {operator!r}")
        return functools.partial(self.make, operator)

    def name_with(self, prefix: str, first: int = 0) -> None:
        """Name each new node by this prefix, its operator, and a number that starts at `first`."""
        self._prefix, self._number = prefix, first

    def make(
        self,
        operator: str,
        *inputs: Value,
        name: str | None = None,
        into: str | None = None,
        outputs: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> Value:
        """Stage a node, and return its output, or a tuple of them if it has several `outputs`.

        `into` names the output, and `name` the node, which otherwise has its output's name.
        """
        given = [None if each is None else self.tensor(each) for each in inputs]
        into = into or self._fresh_name(operator)
        node = ir.node(
            operator, given, attributes, domain=domain, num_outputs=outputs, name=name or into
        )
        for number, output in enumerate(node.outputs):
            output.name = f"{into}/{number}" if number else into
        self.by_name[into] = node.outputs[0]
        self._staged.append(node)
        return node.outputs[0] if outputs == 1 else tuple(node.outputs)

    def like(self, node: Node, *inputs: Value, **changes: Any) -> Value:
        """Stage a node with another's operator, name and attributes, except for `changes`."""
        return self.make(node.op_type, *inputs, name=node.name, **{**node.attributes, **changes})

    def again(self, *inputs: Value, **changes: Any) -> list[Value]:
        """Stage the current node anew with other inputs or attributes, and return its results."""
        node, count = self.node, len(self.node.outputs)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        own = {"name": node.name, "domain": node.domain, **node.attributes, **changes}
        results = self.make(node.op_type, *inputs, outputs=count, **own)
        return list(results) if count > 1 else [results]

    def tensor(self, value: Value, name: str | None = None) -> Value:
        """Return a tensor as it is, and stage anything else as a weight. float64 becomes fp32."""
        if isinstance(value, ir.Value):
            return value
        if not isinstance(value, ir.LazyTensor):
            array = np.asarray(value)
            value = ir.tensor(array.astype(np.float32) if array.dtype == np.float64 else array)
        name = name or self._fresh_name("constant")
        self.by_name[name] = weight = ir.val(name, const_value=value)
        self._staged.append(weight)
        return weight

    def inline(self, body: ir.Graph, *arguments: Value) -> list[Value]:
        """Move a subgraph's nodes and weights to the stage, and return its results.

        Its nodes then read `arguments` in place of its inputs.
        """
        given = dict(zip(body.inputs, map(self.tensor, arguments), strict=True))
        for parameter, argument in given.items():
            parameter.replace_all_uses_with(argument, replace_graph_outputs=False)
        results, nodes = [given.get(each, each) for each in body.outputs], list(body)
        weights = list(body.initializers.values())
        body.outputs.clear()
        body.initializers.clear()
        body.remove(nodes)
        self._staged += [*weights, *nodes]
        return results

    def subgraph(self, inputs: Sequence[Value], make: Callable[[], Sequence[Value]]) -> ir.Graph:
        """Return a subgraph of the nodes that `make` stages, whose results are its outputs."""
        outer, self._staged = self._staged, []
        body = ir.Graph(inputs, make(), nodes=[], name=self._fresh_name("body"))
        self._insert(body)
        self._staged = outer
        return body

    def cast(self, x: Value, to: int, into: str) -> Value:
        """Stage a Cast that is named after its output."""
        return self.Cast(x, to=to, into=into, name=f"{into}/cast")

    def size(self, x: Value, axis: int) -> Value:
        """Stage the size of one axis at run time, as a vector of one element."""
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def count(self, x: Value, axis: int) -> Value:
        """Stage the indices along one axis: 0, 1, 2 and so on."""
        return self.Range(0, self.Squeeze(self.size(x, axis)), 1)

    def plus(self, x: Value, *terms: Value) -> Value:
        """Stage a sum, of which any term but the first may be None."""
        return functools.reduce(self.Add, (each for each in terms if each is not None), x)

    def unflatten(self, rows: Value, origin: Value, columns: int) -> Value:
        """Stage a Reshape of rows with so many columns to the leading axes of `origin`."""
        return self.Reshape(rows, self.Concat(self.Shape(origin, end=-1), [columns], axis=0))

    # Changing the graph.

    def replace(self, node: Node, *results: Value) -> list[Node]:
        """Put the staged nodes in a node's position, and return them.

        The results take over the names and the readers of the node's outputs. That happens at the
        next `commit`, so that a pass goes on seeing the graph as it was.
        """
        heirs: dict[Value, Value] = {}
        for output, result in zip(node.outputs, results, strict=False):
            if self.is_used(output):
                value = self.tensor(result)
                is_own = (value.producer() or value) in self._staged and value not in heirs.values()
                if not is_own or (value.const_value is not None and output.is_graph_output()):
                    value = self.Identity(value)
                heirs[output] = value
        staged, self._staged, self.changed = self._staged, [], True
        self._replacements.append((node, staged, heirs))
        return [each for each in staged if isinstance(each, Node)]

    def set_input(self, node: Node, index: int, value: Value) -> None:
        """Make a node read another tensor, and put the staged nodes before it."""
        node.replace_input_with(index, self.tensor(value))
        self._insert(node.graph, before=node)

    def set_attribute(self, node: Node, name: str, value: Any) -> None:
        """Set one of a node's attributes."""
        node.attributes[name], self.changed = ir.convenience.convert_attribute(name, value), True

    def redirect(self, value: Value, result: Value) -> None:
        """Make a tensor's readers read `result`, and put the staged nodes after its producer."""
        for node, index in value.uses():
            if node.graph is not None:
                node.replace_input_with(index, result)
        self.insert_after(value)

    def insert_after(self, value: Value) -> None:
        """Put the staged nodes after a tensor's producer, or first if it has none."""
        if producer := value.producer():
            self._insert(value.graph, after=producer)
        else:
            self._insert(value.graph, before=next(iter(value.graph), None))

    def follow(self, value: Value, result: Value, renamed: str) -> None:
        """Do as `redirect` does, and hand a tensor's name and its role as an output to `result`."""
        self.redirect(value, result)
        self._hand_over(value, result)
        value.name, value.type, value.shape = renamed, None, None
        self.by_name[renamed] = value

    def replace_output(self, value: Value, result: Value) -> None:
        """Make `result` an output under a tensor's name, and put the staged nodes at the end."""
        self._insert(self.graph)
        self._hand_over(value, result)
        value.name, value.type, value.shape = self._fresh_name("before"), None, None

    def add_input(self, name: str, kind: int, dims: Sequence[int | str | None]) -> Value:
        """Give the graph a further input of an ONNX element type, and return it."""
        self.by_name[name] = value = ir.val(name, ir.DataType(kind), dims)
        self.graph.inputs.append(value)
        self.changed = True
        return value

    def add_output(
        self, value: Value, kind: int, rank: int | None = None, graph: ir.Graph | None = None
    ) -> None:
        """Make a tensor an output of the graph or a subgraph, and put the staged nodes last."""
        graph = self.graph if graph is None else graph
        value.dtype = ir.DataType(kind)
        value.shape = None if rank is None else ir.Shape([None] * rank)
        self._insert(graph)
        graph.outputs.append(value)

    def commit(self) -> None:
        """Carry out the replacements. If a node was replaced twice, the last one counts."""
        for node, staged, _ in self._replacements:
            self._staged = staged
            self._insert(node.graph, before=node)
        for node, heirs in {node: heirs for node, _, heirs in self._replacements}.items():
            for output, heir in heirs.items():
                self._hand_over(output, heir)
                output.replace_all_uses_with(heir)
            cast(ir.Graph, node.graph).remove(node)
        self._replacements = []

    def run(self, *passes: Pass) -> "Editor":
        """Apply each pass, and commit it before the next."""
        for each in passes:
            each(self)
            self.commit()
        return self

    def finish(self) -> ModelProto:
        """Close the editor, and return the new model without the nodes that no output needs."""
        return files.with_weights(self._serialized(), self._large)

    def write_back(self) -> None:
        """Close the editor, and make the same changes to the source's graph."""
        new, graph = self._serialized().graph, self._source.graph
        for field in ("node", "input", "output", "value_info"):
            del getattr(graph, field)[:]
            getattr(graph, field).extend(getattr(new, field))
        graph.initializer.extend(each for each in new.initializer if each.name not in self._stored)
        edit.prune(graph)

    def _serialized(self) -> ModelProto:
        self.commit()
        weights = [each for graph in self.model.graphs() for each in graph.initializers.values()]
        for weight in weights:
            if not (weight.is_graph_input() or weight.is_graph_output()):
                weight.type = weight.shape = None  # Or each would get a `value_info` entry.
        bare = ir.to_proto(self.model)
        for weight in weights:  # The graph has cycles, so only the collector would free these.
            weight.const_value = None
        edit.prune(bare.graph)
        return bare

    def _insert(self, graph: Any, before: Node | None = None, after: Node | None = None) -> None:
        nodes = [each for each in self._staged if isinstance(each, Node)]
        for each in self._staged:
            if isinstance(each, ir.Value) and not each.is_initializer():
                graph.register_initializer(each)
        if before:
            graph.insert_before(before, nodes)
        elif after:
            graph.insert_after(after, nodes)
        else:
            graph.extend(nodes)
        self._staged, self.changed = [], True

    def _hand_over(self, value: Value, heir: Value) -> None:
        for index, output in enumerate(value.graph.outputs if value.is_graph_output() else ()):
            if output is value:
                value.graph.outputs[index] = heir
        heir.name, heir.type = value.name, value.type or heir.type
        heir.shape = heir.shape if value.shape is None else value.shape
        self.by_name[heir.name] = heir

    def _fresh_name(self, stem: str) -> str:
        while True:
            name = f"{self._prefix}{stem}_{self._number}"
            self._number += 1
            if name not in self.by_name:
                return name
