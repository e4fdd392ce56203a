"""The graph of one part of a split model."""

from onnx import ModelProto

from trtforge.batching import Interface, Part
from trtforge.graph import edit
from trtforge.graph.walk import producers, reads


def part_nodes(model: ModelProto, part: Part) -> set[str]:
    """The names of the nodes that lead from a part's inputs to its outputs."""
    made_by, found = producers(model.graph), set[str]()
    seen, pending = {*part.inputs}, [*part.outputs]
    while pending:
        if (name := pending.pop()) not in seen and name in made_by:
            seen.add(name)
            found.add(made_by[name].name)
            pending += reads(made_by[name])
    return found


def host_nodes(model: ModelProto, interface: Interface) -> set[str]:
    """The nodes that ONNX Runtime runs, which stay in fp32."""
    parts = (part for part in interface.parts if part.runs_on == "host")
    return {name for part in parts for name in part_nodes(model, part)}


def part_graph(model: ModelProto, part: Part) -> ModelProto:
    """What passes between parts is an output of the whole graph, so lowering keeps it as it is."""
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
