"""Reading and removing the QuantizeLinear and DequantizeLinear pairs in a graph."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.walk import activations, attribute, nodes, producers

ENOUGH_VALUES = 1000
HEADROOM = 1.5
TYPE_NAMES: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
    TensorProto.FLOAT8E4M3FN: "fp8",
    TensorProto.INT4: "int4",
    TensorProto.FLOAT4E2M1: "fp4",
}


def quantized_types(model: ModelProto) -> set[str]:
    """The precisions that a graph already dequantises from."""
    sources = [node.input[0] for node in nodes(model.graph) if node.op_type == "DequantizeLinear"]
    types = edit.element_types(model) if sources else {}
    return {TYPE_NAMES[types[name]] for name in sources if types.get(name) in TYPE_NAMES}


def quantized_nodes(model: ModelProto) -> list[NodeProto]:
    """The nodes that read a dequantised tensor."""
    dequantized = {n.output[0] for n in model.graph.node if n.op_type == "DequantizeLinear"}
    return [node for node in model.graph.node if dequantized.intersection(node.input)]


def unquantize(model: ModelProto, chosen: Callable[[NodeProto, bool], bool]) -> None:
    """Feed a node the float tensor behind its Q/DQ pair, where `chosen(node, is_weight)`."""
    made_by, moving = producers(model.graph), activations(model.graph)
    for node in quantized_nodes(model):
        for index, name in enumerate(node.input):
            dequantize = made_by.get(name)
            if dequantize is None or dequantize.op_type != "DequantizeLinear":
                continue
            quantize = made_by.get(dequantize.input[0])
            if (
                quantize
                and quantize.op_type == "QuantizeLinear"
                and chosen(node, name not in moving)
            ):
                node.input[index] = quantize.input[0]
    edit.prune(model.graph)


def integer_matmuls(model: ModelProto) -> list[str]:
    """Each MatMul or Gemm of two quantised operands, with the Q/DQ pairs that feed it.

    Their results must be typed fp32. TensorRT-RTX stores the raw integer sums in the result's
    type before it scales them, and in fp16 a sum over a few hundred terms is infinite.
    """
    made_by, names = producers(model.graph), []
    for node in quantized_nodes(model):
        feeders = [made_by.get(name) for name in node.input[:2]]
        pairs = [feeder for feeder in feeders if feeder and feeder.op_type == "DequantizeLinear"]
        if node.op_type in ("Gemm", "MatMul") and len(pairs) == 2:
            quantizers = [made_by[pair.input[0]] for pair in pairs if pair.input[0] in made_by]
            names += [each.name for each in (node, *pairs, *quantizers)]
    return names


def store_lone_weights(model: ModelProto) -> None:
    """Where only a matmul's weights are in 8 bits, hold them so, with no QuantizeLinear.

    TensorRT would fold such a pair away, and build a 16-bit engine from the rounded values.
    """
    made_by, both = producers(model.graph), {*integer_matmuls(model)}
    weights, stored = {tensor.name: tensor for tensor in model.graph.initializer}, set[str]()
    for node in quantized_nodes(model):
        is_lone = node.op_type in ("Gemm", "MatMul") and node.name not in both
        for dequantize in filter(None, map(made_by.get, node.input[:2] if is_lone else ())):
            pair = made_by.get(dequantize.input[0]) if dequantize.input else None
            if not (pair and pair.op_type == "QuantizeLinear") or pair.output[0] in stored:
                continue
            if len(pair.input) < 3 or not {*pair.input} <= weights.keys():
                continue
            values, scale, zero = (files.values(weights[name]) for name in pair.input)
            shape = np.ones(values.ndim, int)
            shape[attribute(pair, "axis", 1) % values.ndim] = scale.size
            steps = values.astype("f") / scale.astype("f").reshape(shape)
            is_whole = zero.dtype.kind in "iu"
            limits = np.iinfo(zero.dtype) if is_whole else ml_dtypes.finfo(zero.dtype)
            steps = steps.round() + zero.reshape(shape) if is_whole else steps
            held = steps.clip(float(limits.min), float(limits.max)).astype(zero.dtype)
            model.graph.initializer.add().CopyFrom(numpy_helper.from_array(held, pair.output[0]))
            stored.add(pair.output[0])
    if stored:
        edit.set_nodes(model.graph, [n for n in model.graph.node if n.output[0] not in stored])
        edit.prune(model.graph)


def widen_thin_ranges(model: ModelProto, samples: int) -> None:
    """Add headroom to an int8 range that rests on few values: unseen ones will pass its peak."""
    shapes, moving = edit.inferred(model), activations(model.graph)
    thin = set()
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] in moving.intersection(shapes):
            dims = shapes[node.input[0]].type.tensor_type.shape.dim
            sizes = [dim.dim_value for dim in dims if dim.dim_value > 0]
            if len(sizes) >= len(dims) - 1 > 0 and samples * math.prod(sizes) < ENOUGH_VALUES:
                thin.add(node.input[1])
    for tensor in model.graph.initializer:
        if tensor.name in thin:
            wider = np.asarray(numpy_helper.to_array(tensor) * HEADROOM)
            tensor.CopyFrom(numpy_helper.from_array(wider, tensor.name))
