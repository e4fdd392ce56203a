"""The graph of one part of a split model."""

from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.ragged import trace_flow
from trtforge.compiler.graph.walk import producers, reads
from trtforge.core.batching import Interface, Part


def part_nodes(model: ModelProto, part: Part) -> set[str]:
    """Return the names of the nodes that lead from a part's inputs to its outputs."""
    made_by, found = producers(model.graph), set[str]()
    seen, pending = {*part.inputs}, [*part.outputs]
    while pending:
        if (name := pending.pop()) not in seen and name in made_by:
            seen.add(name)
            found.add(made_by[name].name)
            pending += reads(made_by[name])
    return found


def host_nodes(model: ModelProto, interface: Interface) -> set[str]:
    """Return the nodes that ONNX Runtime or the driver computes, which stay in fp32."""
    outside = {node.name for node in model.graph.node}
    for part in interface.graphs:
        outside = outside - part_nodes(model, part) if part else set()
    parts = (part for part in interface.parts if part.runs_on == "host")
    return outside.union(*(part_nodes(model, part) for part in parts))


def part_graph(model: ModelProto, part: Part | None) -> ModelProto:
    """Return the graph of one part of a model, or the whole model for None.

    What passes between parts is an output of the whole graph, so lowering keeps it as it is.
    """
    if part is None:
        return model
    own, whole = part_nodes(model, part), model.graph
    piece = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    graph, ports = piece.graph, {value.name: value for value in (*whole.input, *whole.output)}
    graph.name = "part"
    edit.set_nodes(graph, (node for node in whole.node if node.name in own))
    read, made = {name for node in graph.node for name in reads(node)}, producers(graph)
    graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name in read)
    graph.input.extend(port for name, port in ports.items() if name in read - made.keys())
    graph.output.extend(ports[name] for name in part.outputs)
    return piece


def branches(model: ModelProto, part: Part) -> list[Part]:
    """Split a host part into pieces that share no selection, such as one for each image."""
    selectors, groups = trace_flow(model).selectors, list[tuple[set[str], list[str]]]()
    for name in part.outputs:
        own = part_nodes(model, part.model_copy(update={"outputs": [name]})) & selectors
        joined = [group for group in groups if group[0] & own or not (group[0] or own)]
        groups = [group for group in groups if group not in joined]
        groups.append(
            (own.union(*(g[0] for g in joined)), [*(n for g in joined for n in g[1]), name])
        )
    if sum(bool(own) for own, _ in groups) < 2:
        return [part]
    return [part.model_copy(update={"outputs": outputs}) for _, outputs in groups]
