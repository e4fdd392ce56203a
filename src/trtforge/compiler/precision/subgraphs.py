"""What lowering must know of the bodies of If, Loop and Scan."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.bodies import Feeds, bodies_run, scanned_axes
from trtforge.compiler.graph.loops import ending_tests
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS, count_multiply_adds
from trtforge.compiler.graph.ragged import with_bodies
from trtforge.compiler.graph.walk import downstream, graphs, nodes, reads, subgraphs
from trtforge.compiler.graph.widen import FLOAT
from trtforge.core.tensors import Arrays

NO_LIMIT = 2**31 - 1  # Exporters give a `while` loop a trip count of at least this.
Measure = Callable[[ModelProto, Iterator[Arrays], Sequence[str]], dict[str, float]]


def largest_everywhere(
    measure: Measure,
    model: ModelProto,
    feeds: Feeds,
    libraries: Sequence[str],
    skipped: Collection[str],
) -> dict[str, float]:
    """Return the largest value that `measure` gives each tensor, in the graph or at any step."""
    found = measure(model, iter(feeds()), libraries)
    for body, steps in bodies_run(model, feeds, libraries, skipped):
        for name, value in measure(body, iter(steps()), libraries).items():
            found[name] = max(value, found.get(name, value))
    return found


def multiply_adds_in_bodies(
    model: ModelProto, feeds: Sequence[Arrays], libraries: Sequence[str]
) -> dict[str, int]:
    """Count the multiply-adds of each node in a body, over all the steps of an average feed.

    A node that handles a list is left out, and so is one with no matmul.
    """
    if not any(map(subgraphs, model.graph.node)):
        return {}
    lists = {n for n, value in edit.inferred(model).items() if value.type.HasField("sequence_type")}
    skipped = {
        node.name
        for node in model.graph.node
        if lists.intersection(reads(node))
        or all(n.op_type not in MULTIPLIERS for n in with_bodies(node))
    }
    costs: dict[str, int] = {}
    for body, steps in bodies_run(model, lambda: feeds, libraries, skipped):
        runs = sum(1 for _ in steps()) / len(feeds)
        once = count_multiply_adds(body, next(iter(steps())), libraries)
        costs |= {name: round(cost * runs) for name, cost in once.items()}
    return costs


def unreached(
    model: ModelProto, peaks: Collection[str], known: Mapping[str, ValueInfoProto]
) -> list[str]:
    """Return the nodes in bodies that no sample ran. Nothing shows that 16 bits would suit them."""
    return [
        inner.name
        for node in model.graph.node
        for inner in with_bodies(node)[1:]
        if any(_is_float(name, known) and name not in peaks for name in inner.output)
    ]


def accumulators(model: ModelProto) -> list[str]:
    """Return the nodes that carry a loop's state to the next step, other than through a matmul.

    In 16 bits a running sum loses each small term, and the errors of all the steps add up.
    """
    kept = []
    for node in (node for node in nodes(model.graph) if node.op_type in ("Loop", "Scan")):
        (body,), is_loop = subgraphs(node), node.op_type == "Loop"
        count = len(node.input) - (2 if is_loop else len(scanned_axes(node)))
        before, after = body.input[2 if is_loop else 0 :], body.output[1 if is_loop else 0 :]
        for old, new in zip(before[:count], after, strict=False):
            carried = downstream(body, [old.name], {*MULTIPLIERS, "Shape"})
            leading = _upstream(body, new.name, MULTIPLIERS)
            kept += [n.name for n in leading if carried.intersection(n.output) and not subgraphs(n)]
    return kept


def open_ended(model: ModelProto, known: Mapping[str, ValueInfoProto]) -> list[str]:
    """Return the loops that only a test of floats ends. Rounding could keep one going forever."""
    weights = {tensor.name: tensor for graph in graphs(model.graph) for tensor in graph.initializer}
    found = []
    for node in (node for node in nodes(model.graph) if node.op_type == "Loop"):
        limit = node.input[0]
        if limit and (limit not in weights or numpy_helper.to_array(weights[limit]) < NO_LIMIT):
            continue
        tests = ending_tests(node)
        if tests and all(_is_float(test.input[0], known) for test in tests):
            found.append(node.name)
    return found


def flattened(model: ModelProto) -> ModelProto:
    """Return the graph with each body written once in its node's place. It is not for running.

    In it, a search for hazards follows a tensor into a body and out again, under the same names.
    """
    if not any(map(subgraphs, model.graph.node)):
        return model
    flat = edit.copy(model)
    edit.forget_shapes(flat)
    for graph in list(graphs(model.graph))[1:]:
        flat.graph.initializer.extend(graph.initializer)
    flat.graph.initializer.append(numpy_helper.from_array(np.array(0), "flattened/zero"))
    edit.set_nodes(flat.graph, _flat_nodes(model.graph, model.graph.input[0].name))
    for output in flat.graph.output:
        output.type.tensor_type.ClearField("shape")
    return flat


def _flat_nodes(graph: GraphProto, any_input: str) -> Iterator[NodeProto]:
    def link(operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
        return helper.make_node(operator, inputs, [output], f"{output}/link", **attributes)

    for node in graph.node:
        bodies = subgraphs(node)
        if node.op_type not in ("If", "Loop", "Scan"):
            yield node
            continue
        parameters = [value.name for value in bodies[0].input]
        given = dict(zip(parameters, node.input, strict=False))
        if node.op_type == "Loop":  # Arithmetic on the step's number is like that on a shape.
            yield link("Size", [any_input], parameters[0])
            yield link("Equal", [parameters[0]] * 2, parameters[1])
            given = {name: given[name] for name in parameters[2:]}
        elif node.op_type == "Scan":
            for name, axis in zip(parameters[::-1], scanned_axes(node)[::-1], strict=False):
                yield link("Gather", [given.pop(name), "flattened/zero"], name, axis=axis)
        yield from (link("Identity", [outer], name) for name, outer in given.items())
        for body in bodies:
            yield from _flat_nodes(body, any_input)
        for number, name in enumerate(node.output):
            results = [body.output[number + (node.op_type == "Loop")].name for body in bodies]
            if name and node.op_type == "If":
                yield link("Where", [node.input[0], *results], name)
            elif name:
                yield link("Identity", results, name)


def _upstream(graph: GraphProto, name: str, stop_at: Collection[str]) -> list[NodeProto]:
    """Return the nodes that a tensor is computed by, not through the operators in `stop_at`."""
    needed, found = {name}, []
    for node in reversed(graph.node):
        if node.op_type not in stop_at and needed.intersection(node.output):
            needed.update(reads(node))
            found.append(node)
    return found


def _is_float(name: str, known: Mapping[str, ValueInfoProto]) -> bool:
    return name in known and known[name].type.tensor_type.elem_type == FLOAT
