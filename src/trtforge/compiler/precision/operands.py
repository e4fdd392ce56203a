"""Choosing the operands that int8 and fp8 quantise, so that TensorRT finds fast kernels for them.

Each function takes `floats`, the names of the float tensors whose ranges are known.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.walk import SHAPE_READERS, activations, attribute

FAMILY = {"Conv": "Conv", "ConvTranspose": "Conv", "Gemm": "MatMul", "MatMul": "MatMul"}
NARROWEST = 16  # With fewer channels than this, a layer seldom gains from 8 bits.
LARGEST_FP8_KERNEL = 32  # TensorRT has no fp8 convolution with more taps.
# TensorRT fuses these into the convolution before them, if they read nothing else.
EPILOGUE = {
    "Add", "BatchNormalization", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "LeakyRelu",
    "Mul", "PRelu", "Relu", "Sigmoid", "Softplus", "Sub", "Tanh",
}  # fmt: skip
# These have int8 kernels of their own.
INT8_LAYERS = {
    "AveragePool", "BatchNormalization", "GlobalAveragePool", "HardSwish", "MaxPool", "Mul",
    "Resize",
}  # fmt: skip


class Operand(NamedTuple):
    """One input of a node."""

    node: str
    position: int
    tensor: str


def channel_axis(node: NodeProto, weights: Mapping[str, TensorProto]) -> int | None:
    """The axis of output channels in a node's second input, if that is a weight with one."""
    if node.op_type not in FAMILY or node.input[1] not in weights:
        return None
    if node.op_type == "ConvTranspose":
        return 1 if attribute(node, "group", 1) == 1 else None
    if node.op_type == "Conv" or attribute(node, "transB"):
        return 0
    return 1 if len(weights[node.input[1]].dims) == 2 else None


def of_plain_layers(
    model: ModelProto, floats: Collection[str], narrowest: int = NARROWEST
) -> set[Operand]:
    """The operands of each Conv, Gemm and MatMul whose weight can be stored in 8 bits alone."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    return {
        operand
        for node in model.graph.node
        if node.op_type != "ConvTranspose" and channel_axis(node, weights) is not None
        if node.input[0] in floats and node.input[0] not in weights
        if min(weights[node.input[1]].dims[:2]) >= narrowest
        for operand in _operands(node)[:2]
    }


def of_faster_layers(model: ModelProto, floats: Collection[str], precision: str) -> set[Operand]:
    """The operands of each convolution and matmul with weights that has a fast 8-bit kernel."""
    known, moving, chosen = edit.inferred(model), activations(model.graph), set[Operand]()
    inputs = {value.name for value in model.graph.input}
    for node in (node for node in model.graph.node if node.op_type in FAMILY):
        fixed = [name for name in node.input[:2] if name not in moving]
        if len(fixed) != 1 or not all(name in floats for name in node.input[:2]):
            continue
        dims = known[fixed[0]].type.tensor_type.shape.dim if fixed[0] in known else ()
        shape = [dim.dim_value for dim in dims]
        if FAMILY[node.op_type] == "MatMul":
            gains = len(shape) >= 2 and min(shape[-2:]) >= NARROWEST
        elif len(shape) < 3 or fixed != node.input[1:2]:
            gains = False
        else:
            gains = _convolution_gains(node, shape, precision, node.input[0] in inputs)
        chosen.update(_operands(node)[:2] if gains else ())
    return chosen


def _convolution_gains(
    node: NodeProto, shape: Sequence[int], precision: str, is_first: bool
) -> bool:
    channels, kernel = shape[:2], shape[2:]
    if node.op_type == "ConvTranspose":
        return precision == "int8"
    if precision == "fp8":
        return min(channels) > NARROWEST and math.prod(kernel) <= LARGEST_FP8_KERNEL
    if min(channels) >= NARROWEST:
        return True
    # int8 also has kernels for depthwise convolutions, and for narrow ones such as a stem.
    if attribute(node, "group", 1) > 1:
        return channels[0] % 8 == 0 and min(kernel) >= 3
    is_aligned = any(size % 8 == 0 for size in channels) and len(set(kernel)) == 1
    return is_aligned and (is_first or max(channels) >= NARROWEST)


def between_convolutions(
    model: ModelProto, floats: Collection[str], precision: str, layers: Collection[Operand]
) -> set[Operand]:
    """The further operands that keep a chain of the quantised `layers` in 8 bits throughout.

    TensorRT fuses a residual Add into the convolution before it if only the shortcut is quantised.
    """
    moving = activations(model.graph).intersection(floats)
    quantized, chosen = {operand.node for operand in layers}, set[Operand]()
    fused_into: dict[str, str] = {}  # For each tensor, the layer whose kernel makes it.
    depths: dict[str, int] = {}  # The number of layers on the longest path to each tensor.
    for node in model.graph.node:
        reads = [operand for operand in _operands(node) if operand.tensor in moving]
        origins = {fused_into.get(operand.tensor) for operand in reads}
        depth = max((depths.get(operand.tensor, 0) for operand in reads), default=0)
        depths |= dict.fromkeys(node.output, depth + (node.op_type in FAMILY))
        if node.name in quantized:
            fused_into[node.output[0]] = node.name
        elif node.op_type in EPILOGUE and len(origins) == 1 and None not in origins:
            fused_into[node.output[0]] = fused_into[reads[0].tensor]
        elif node.op_type == "Add" and len(reads) == 2 and origins != {None}:
            chosen.add(min(reads, key=lambda r: (r.tensor in fused_into, depths.get(r.tensor, 0))))
        elif node.op_type in INT8_LAYERS and precision == "int8":
            chosen.update(reads)
    # A layer writes its result in 8 bits only if every reader takes it so.
    tensors = moving.intersection(operand.tensor for operand in (*layers, *chosen))
    others = (node for node in model.graph.node if node.op_type not in {*FAMILY, *SHAPE_READERS})
    return {each for node in others for each in _operands(node) if each.tensor in tensors}


def _operands(node: NodeProto) -> list[Operand]:
    return [Operand(node.name, position, name) for position, name in enumerate(node.input)]
