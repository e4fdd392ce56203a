"""Make a graph compute in fp32, optionally rounding wherever it had a 16-bit type."""

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.walk import graphs, nodes

STAYS_FP32 = "in fp32: "  # Begins the name of a node that a rewrite makes, and 16 bits would spoil.
FLOAT = TensorProto.FLOAT
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
OTHER_FLOATS = (*HALVES, TensorProto.DOUBLE)
TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "precision", "stash_type", "softmax_precision"}
# These only move or select values, so there is nothing to round after them.
EXACT = {
    "Abs", "Concat", "Constant", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Neg",
    "Relu", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where",
}  # fmt: skip


def widened(model: ModelProto, rounding: bool = False) -> ModelProto:
    """Return a copy in which every float tensor is fp32, the inputs and outputs too.

    With `rounding`, a tensor that was fp16 or bf16 is cast to that type and back.
    """
    types = edit.element_types(model) if rounding else {}
    wide = edit.copy(model)
    for tensor in files.tensors(wide):
        if tensor.data_type in OTHER_FLOATS:
            values = numpy_helper.to_array(tensor)
            if tensor.data_type == TensorProto.DOUBLE:
                most = np.finfo(np.float32).max
                values = np.where(np.isfinite(values), values.clip(-most, most), values)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    for node in nodes(wide.graph):
        for item in node.attribute:
            if item.name in TYPE_ATTRIBUTES and item.i in OTHER_FLOATS:
                item.i = FLOAT
    for graph in reversed(list(graphs(wide.graph))):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in OTHER_FLOATS:
                value.type.tensor_type.elem_type = FLOAT
        if rounding:
            _round(graph, types)
    return wide


def float_types(model: ModelProto) -> set[int]:
    """Return which of fp16, bf16 and float64 occur in the graph."""
    return set(edit.element_types(model).values()).intersection(OTHER_FLOATS)


def cast(source: str, target: str, to: int) -> NodeProto:
    """Return a Cast node, named after its output."""
    return helper.make_node("Cast", [source], [target], f"{target}/cast", to=to)


def _round(graph: GraphProto, types: dict[str, int]) -> None:
    rewritten = []
    for node in graph.node:
        rewritten.append(node)
        for index, name in enumerate(node.output):
            if types.get(name) in HALVES and node.op_type not in EXACT:
                node.output[index] = f"{name}/exact"
                rewritten.append(cast(f"{name}/exact", f"{name}/half", types[name]))
                rewritten.append(helper.make_node("Cast", [f"{name}/half"], [name], to=FLOAT))
    edit.set_nodes(graph, rewritten)
