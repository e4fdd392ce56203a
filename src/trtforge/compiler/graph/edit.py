"""Changes to a model's declarations, which build no nodes and so need no `Editor`."""

from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from trtforge.compiler.graph.files import skeleton, with_weights
from trtforge.compiler.graph.walk import graphs, nodes, opset, producers, reads, subgraphs
from trtforge.core.errors import UnsupportedError, explained
from trtforge.core.tensors import Arrays


def copy(model: ModelProto) -> ModelProto:
    """Return a model that shares nothing with this one."""
    duplicate = ModelProto()
    duplicate.CopyFrom(model)
    return duplicate


def set_nodes(graph: GraphProto, new: Iterable[NodeProto]) -> None:
    """Replace a graph's nodes. The new ones may include the old."""
    staged = GraphProto(node=new)
    del graph.node[:]
    graph.node.extend(staged.node)


def set_dims(value: ValueInfoProto, dims: Sequence[int | str | None]) -> None:
    """Declare a tensor's shape: a size, a name, or None for each axis."""
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    del shape.dim[:]
    for dim in dims:
        entry = shape.dim.add()
        if isinstance(dim, int):
            entry.dim_value = dim
        elif dim is not None:
            entry.dim_param = dim


def forget_shapes(model: ModelProto) -> None:
    """Drop recorded shapes other than the inputs'. They are often stale, and tools trust them."""
    for graph in graphs(model.graph):
        del graph.value_info[:]
        for output in graph.output:
            for dim in output.type.tensor_type.shape.dim:
                dim.Clear()


def size_inputs(model: ModelProto, dims: Mapping[str, Sequence[int | str | None]]) -> None:
    """Declare the shapes of the inputs that are named, and forget those of all but the inputs."""
    forget_shapes(model)
    for value in model.graph.input:
        if value.name in dims:
            set_dims(value, dims[value.name])


def redirect(graph: GraphProto, renamed: Mapping[str, str]) -> None:
    """Make every reader of a key read its value instead."""
    for node in nodes(graph):
        node.input[:] = [renamed.get(name, name) for name in node.input]


def rename(graph: GraphProto, renamed: Mapping[str, str]) -> None:
    """Give tensors new names, all at once."""
    redirect(graph, renamed)
    for each in graphs(graph):
        for node in each.node:
            node.output[:] = [renamed.get(name, name) for name in node.output]
        for item in (*each.input, *each.output, *each.value_info, *each.initializer):
            item.name = renamed.get(item.name, item.name)


def freeze(graph: GraphProto, values: Arrays) -> None:
    """Turn inputs into constants."""
    for value in [value for value in graph.input if value.name in values]:
        graph.input.remove(value)
    graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in values.items())


def prune(graph: GraphProto) -> None:
    """Remove the nodes and weights that no output needs."""
    made_by, needed = producers(graph), set[str]()
    left = [output.name for output in graph.output]
    while left:
        if (name := left.pop()) not in needed:
            needed.add(name)
            left += reads(made_by[name]) if name in made_by else []
    for index in reversed(range(len(graph.node))):
        if not needed.intersection(filter(None, graph.node[index].output)):
            del graph.node[index]
    for field in (graph.initializer, graph.value_info):
        for index in reversed(range(len(field))):
            if field[index].name not in needed:
                del field[index]
    for node in graph.node:
        for body in subgraphs(node):
            prune(body)


def add_outputs(model: ModelProto, names: Iterable[str]) -> None:
    """Make these tensors outputs too."""
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(
        ValueInfoProto(name=n) for n in dict.fromkeys(names) if n not in present
    )


def with_inferred_shapes(bare: ModelProto) -> ModelProto:
    """Return a copy of a model with no large weights, with the types and shapes that ONNX infers.

    onnx 1.23 infers nothing for a group norm, so an instance norm stands in for it meanwhile.
    """
    norms = {node.output[0] for node in nodes(bare.graph) if node.op_type == "GroupNormalization"}

    def rename_norms(model: ModelProto, operator: str) -> None:
        for node in nodes(model.graph) if norms else ():
            if norms.intersection(node.output):
                node.op_type = operator

    rename_norms(bare, "InstanceNormalization")
    found = onnx.shape_inference.infer_shapes(bare, data_prop=True)
    for model in (bare, found):
        rename_norms(model, "GroupNormalization")
    return found


def inferred(model: ModelProto) -> dict[str, ValueInfoProto]:
    """Return the type and shape of every tensor for which ONNX can work them out."""
    bare = with_inferred_shapes(skeleton(model)[0])
    found: dict[str, ValueInfoProto] = {}
    for graph in graphs(bare.graph):
        found |= {v.name: v for v in (*graph.input, *graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            found[tensor.name] = onnx.helper.make_tensor_value_info(
                tensor.name, tensor.data_type, list(tensor.dims)
            )
    return found


def element_types(model: ModelProto) -> dict[str, int]:
    """Return each tensor's ONNX element type, where it can be worked out."""
    return {name: value.type.tensor_type.elem_type for name, value in inferred(model).items()}


def with_opset(model: ModelProto, version: int) -> ModelProto:
    """Return a copy, converted to an opset."""
    bare, large = skeleton(model)
    way_out = f"Export the model again at opset {version} or later."
    what = f"cannot convert the graph from opset {opset(model)} to {version}."
    with explained(what, way_out, UnsupportedError):
        return with_weights(onnx.version_converter.convert_version(bare, version), large)
