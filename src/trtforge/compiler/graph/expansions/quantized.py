"""Quantisation in forms that TensorRT does not take.

A whole graph goes back to floats: its weights are dequantised, and its activations keep their
clipping and lose their rounding. A lone operator at the edge of a graph is written out exactly.
"""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import FUSED, TO_FLOATS, expands
from trtforge.compiler.graph.values import FLOAT, INT32, Value, made_by, padded, sizes
from trtforge.compiler.graph.walk import graphs, nodes
from trtforge.core.tensors import Array

PAIR = ("QuantizeLinear", "DequantizeLinear")
DYNAMIC = {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QAttention"}
TAKEN = (TensorProto.INT8, TensorProto.INT4)
INTEGERS = (*TAKEN, TensorProto.UINT8, TensorProto.UINT4, TensorProto.INT16, TensorProto.UINT16)
# These give the same whether they come before dequantising or after it.
MOVES = (
    "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
)  # fmt: skip
ON_CODES = (
    "Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax",
)  # fmt: skip


def goes_back_to_floats(model: ModelProto) -> bool:
    """Return whether the graph rounds its activations in a way that TensorRT cannot."""
    weights = {t.name: t for graph in graphs(model.graph) for t in graph.initializer}
    weights |= {
        n.output[0]: n.attribute[0].t for n in nodes(model.graph) if n.op_type == "Constant"
    }
    read = {name for node in nodes(model.graph) for name in node.input}

    def is_foreign(node: Any) -> bool:
        if node.op_type == "DynamicQuantizeLinear":
            return node.output[0] in read
        if node.op_type != "QuantizeLinear" or node.output[0] not in read:
            return node.op_type in DYNAMIC
        if not (zero := padded(node.input, 3)[2]):
            return not any(each.name == "output_dtype" for each in node.attribute)
        if zero not in weights or weights[zero].data_type not in INTEGERS:
            return False
        is_signed = weights[zero].data_type in TAKEN
        return not is_signed or bool(numpy_helper.to_array(weights[zero]).astype(int).any())

    on_codes = any(n.op_type.startswith(("QLinear", "QGemm")) for n in nodes(model.graph))
    return any(map(is_foreign, nodes(model.graph))) or (on_codes and len(model.graph.node) > 1)


def _floats(op: Editor, x: Value) -> Value:
    weight = op.constant(x)
    return op.Cast(x, to=FLOAT) if weight is None else weight.astype(np.float32)


def _aligned(op: Editor, factor: Value, x: Value, node: Any) -> Value:
    """A scale or a zero point as floats that broadcast over `x`. None if that cannot be told."""
    values, shape = _floats(op, 0 if factor is None else factor), sizes(x)
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    if isinstance(values, np.ndarray) and values.size == 1:
        return values.reshape(())
    if sizes(factor) in ([], [1]):
        return values
    if shape is None or (block and not shape[axis]):
        return None
    if isinstance(values, np.ndarray):
        if block:
            return values.take(np.arange(shape[axis] or 0) // block, axis)
        return values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    if block:
        return op.Gather(values, np.arange(shape[axis] or 0) // block, axis=axis)
    return op.Reshape(values, [-1, *[1] * (len(shape) - 1 - axis % len(shape))])


def _scale_and_zero(op: Editor, node: Any) -> tuple[Value, Value] | None:
    x, *factors = padded(node.inputs, 3)
    scale, zero = (_aligned(op, each, x, node) for each in factors)
    return None if scale is None or zero is None else (scale, zero)


def _code_range(quantize: Any) -> tuple[float, float]:
    limits = ml_dtypes.iinfo(quantize.outputs[0].dtype.numpy())
    return float(limits.min), float(limits.max)


def _decoded(op: Editor, codes: Value, scale: Value, zero: Value) -> Value:
    codes = _floats(op, codes)
    if all(isinstance(each, np.ndarray) for each in (codes, scale, zero)):
        return (codes - zero) * scale
    return op.Mul(op.Sub(codes, zero), scale)


def _unrounded(op: Editor, codes: Value, scale: Value, zero: Value) -> Value:
    """What the codes stand for, from the floats that they were made of."""
    quantize = made_by(codes, "QuantizeLinear")
    if quantize and codes.dtype in INTEGERS and (own := _scale_and_zero(op, quantize)):
        x, (low, high) = quantize.inputs[0], _code_range(quantize)
        if not all(isinstance(each, np.ndarray) for each in (*own, scale, zero)):
            shifted = op.Clip(op.Add(op.Div(x, own[0]), own[1]), low, high)
            return op.Mul(op.Sub(shifted, zero), scale)
        if (weight := op.constant(x)) is not None:
            return ((np.rint(weight / own[0]) + own[1]).clip(low, high) - zero) * scale
        if np.array_equal(own[0], scale) and np.array_equal(own[1], zero):
            least, most = (low - zero) * scale, (high - zero) * scale
            return op.Min(op.Max(x, least), most) if least.ndim else op.Clip(x, least, most)
        shifted = op.Clip(op.Add(op.Div(x, own[0]), own[1]), low, high)
        return op.Mul(op.Sub(shifted, zero), scale)
    is_one_scale = all(isinstance(each, np.ndarray) and not each.ndim for each in (scale, zero))
    if is_one_scale and (move := made_by(codes, *MOVES)) and len(move.outputs) == 1:
        first = _unrounded(op, move.inputs[0], scale, zero)
        return op.make(move.op_type, first, *move.inputs[1:], **move.attributes)
    return _decoded(op, codes, scale, zero)


@expands("DequantizeLinear", into=TO_FLOATS)
def without_rounding(op: Editor, codes: Value, *_: Value) -> Value:
    """Replace a DequantizeLinear, and any QuantizeLinear before it, by their clipping alone."""
    own = _scale_and_zero(op, op.node) if codes.dtype else None
    return own and _unrounded(op, codes, *own)


def _is_taken(op: Editor, kind: Any, zero: Value) -> bool:
    if kind not in (*INTEGERS, INT32):
        return True
    values = op.constant(0 if zero is None else zero)
    return kind in TAKEN and (values is None or not values.astype(int).any())


@expands("DequantizeLinear")
def dequantize(op: Editor, codes: Value, scale: Value, zero: Value = None) -> Value:
    """Dequantise weights or an input whose type or zero point TensorRT does not take."""
    if _is_taken(op, codes.dtype, zero) or not (own := _scale_and_zero(op, op.node)):
        return None
    is_table = made_by(codes, "Gather") and op.constant(codes.producer().inputs[0]) is not None
    return (_unrounded if is_table else _decoded)(op, codes, *own)


@expands("QuantizeLinear")
def quantize(op: Editor, x: Value, scale: Value, zero: Value = None) -> Value:
    """Quantise an output whose type or zero point TensorRT does not take."""
    kind = op.node.outputs[0].dtype
    if _is_taken(op, kind, zero) or not (own := _scale_and_zero(op, op.node)):
        return None
    codes = op.Add(op.Round(op.Div(x, own[0])), own[1])
    return op.Cast(op.Clip(codes, *_code_range(op.node)), to=kind)


def _weights(op: Editor, codes: Value, scale: Value, zero: Value, axis: int) -> Value:
    """Dequantised, with one scale for all or one for each index of `axis`."""
    array, rank = op.constant(codes), len(sizes(codes) or ())
    factors = [_floats(op, 0 if each is None else each) for each in (scale, zero)]
    if array is not None and all(isinstance(each, np.ndarray) for each in factors):
        shape = [1] * (array.ndim - 1 - axis % array.ndim)
        return _decoded(op, array, *(each.reshape(-1, *shape) for each in factors))
    shape = [-1, *[1] * (rank - 1 - axis % rank)] if rank else [-1]
    return _decoded(op, codes, *(op.Reshape(each, shape) for each in factors))


def _dynamic_operand(op: Editor, codes: Value, scale: Value, zero: Value, axis: int) -> Value:
    if dynamic := made_by(codes, "DynamicQuantizeLinear"):
        return dynamic.inputs[0]
    return _weights(op, codes, scale, zero, axis)


@expands("Mul", into=TO_FLOATS)
def integer_matmul(op: Editor, *operands: Value) -> Value:
    """Write a dynamically quantised matmul or convolution in floats.

    ONNX Runtime's dynamic quantiser ends each with a Cast and a Mul by two scales.
    """
    for sums, factor in (operands, operands[::-1]):
        cast, both = made_by(sums, "Cast"), made_by(factor, "Mul")
        matmul = cast and made_by(cast.inputs[0], "MatMulInteger", "ConvInteger")
        if not (matmul and both):
            continue
        x, w, x_zero, w_zero = padded(matmul.inputs, 4)
        first = made_by(x, "DynamicQuantizeLinear")
        scales = sorted(both.inputs, key=lambda each: not first or each is not first.outputs[1])
        is_conv = matmul.op_type == "ConvInteger"
        x = _dynamic_operand(op, x, scales[0], x_zero, -1)
        w = _dynamic_operand(op, w, scales[1], w_zero, 0 if is_conv else -1)
        return op.make("Conv" if is_conv else "MatMul", x, w, **matmul.attributes)
    return None


@expands("DynamicQuantizeMatMul", domain=FUSED, into=TO_FLOATS)
def dynamic_matmul(op: Editor, *inputs: Value) -> Value:
    """Write ONNX Runtime's fused, dynamically quantised matmul in floats."""
    x, w, scale, zero, bias = padded(inputs, 5)
    return op.plus(op.MatMul(x, _weights(op, w, scale, zero, -1)), bias)


@expands("MatMulIntegerToFloat", domain=FUSED, into=TO_FLOATS)
def shared_dynamic_matmul(op: Editor, *inputs: Value) -> Value:
    """Write in floats a matmul that shares its dynamically quantised input with others."""
    x, w, x_scale, w_scale, x_zero, w_zero, bias = padded(inputs, 7)
    x = _dynamic_operand(op, x, x_scale, x_zero, -1)
    return op.plus(op.MatMul(x, _dynamic_operand(op, w, w_scale, w_zero, -1)), bias)


@expands("QAttention", domain=FUSED, into=TO_FLOATS)
def dynamic_attention(op: Editor, *inputs: Value) -> Value:
    """Write quantised attention as the fused operator in floats, which is expanded in its turn."""
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = padded(inputs, 9)
    x, w = _dynamic_operand(op, x, x_scale, x_zero, -1), _weights(op, w, w_scale, w_zero, -1)
    own = {"outputs": len(op.node.outputs), "domain": FUSED, **op.attributes()}
    return op.Attention(x, w, bias, mask, past, **own)


@expands("DynamicQuantizeLSTM", domain=FUSED, into=TO_FLOATS)
def dynamic_lstm(op: Editor, x: Value, *rest: Value) -> Value:
    """Write a quantised LSTM in floats.

    Its weights are stored transposed, with scales for each direction or each column.
    """
    matrices: list[Array] = []
    for codes, scale, zero in ((rest[0], *rest[7:9]), (rest[1], *rest[9:11])):
        codes, scale, zero = (_floats(op, each) for each in (codes, scale, zero))
        scale, zero = (each.reshape(len(codes), 1, -1) for each in (scale, zero))
        matrices.append(((codes - zero) * scale).transpose(0, 2, 1))
    count = len(op.node.outputs)
    return op.LSTM(x, *matrices, *rest[2:7], outputs=count, **op.attributes())


@expands("MatMulInteger", "ConvInteger")
def lone_integer_matmul(op: Editor, *inputs: Value) -> Value:
    """Write an integer matmul or convolution in floats, which are exact up to 16 million."""
    x, w, x_zero, w_zero = padded(inputs, 4)
    is_conv = op.node.op_type == "ConvInteger"
    x = _weights(op, x, 1.0, x_zero, -1 if is_conv else -2)
    w = _weights(op, w, 1.0, w_zero, 0 if is_conv else -1)
    return op.Cast(
        op.Round(op.make("Conv" if is_conv else "MatMul", x, w, **op.attributes())), to=INT32
    )


def _bias(op: Editor, codes: Value, x_scale: Value, w_scale: Value) -> Value:
    scales = [op.constant(each) for each in (x_scale, w_scale)]
    known = scales[0] is not None and scales[1] is not None
    scale = np.multiply(*scales) if known else op.Mul(x_scale, w_scale)  # type: ignore[arg-type]
    return codes and _weights(op, codes, scale, None, -1)


@expands("QLinearConv", "QLinearMatMul", into=TO_FLOATS)
@expands("QLinearConv", "QLinearMatMul")
def matmul_of_codes(op: Editor, *inputs: Value) -> Value:
    """Write the float operator, between a DequantizeLinear and a QuantizeLinear."""
    operator = op.node.op_type.removeprefix("QLinear")
    codes, scale, zero = inputs[3:6]
    x, w = (
        op.DequantizeLinear(*inputs[:3]),
        _weights(op, codes, scale, zero, -(operator == "MatMul")),
    )
    bias = [_bias(op, each, inputs[1], inputs[4]) for each in inputs[8:]]
    return op.QuantizeLinear(op.make(operator, x, w, *bias, **op.attributes()), *inputs[6:8])


@expands("QGemm", domain=FUSED, into=TO_FLOATS)
def gemm_of_codes(op: Editor, *inputs: Value) -> Value:
    """Write a quantised Gemm in floats. Its `alpha` scales the bias too."""
    codes, scale, zero = padded(inputs[6:], 3)
    w = _weights(op, inputs[3], inputs[4], inputs[5], 0 if op.attribute("transB") else 1)
    bias, beta = _bias(op, codes, inputs[1], inputs[4]), op.attribute("alpha")
    y = op.Gemm(op.DequantizeLinear(*inputs[:3]), w, bias, beta=beta, **op.attributes())
    return op.QuantizeLinear(y, scale, zero) if scale else y


@expands(*(f"QLinear{name}" for name in (*ON_CODES, "Concat")), domain=FUSED, into=TO_FLOATS)
def operator_on_codes(op: Editor, *inputs: Value) -> Value:
    """Write the float operator, with each operand dequantised and the result quantised."""
    operator = op.node.op_type.removeprefix("QLinear")
    if op.attribute("channels_last"):
        return None
    last = 6 if operator in ("Add", "Mul") else 3
    given, result = (
        (inputs[2:], inputs[:2]) if operator == "Concat" else (inputs[:last], inputs[last:])
    )
    operands = (op.DequantizeLinear(*given[at : at + 3]) for at in range(0, len(given), 3))
    own = op.attributes("channels_last", "opset")
    return op.QuantizeLinear(op.make(operator, *operands, **own), *result)


@expands(*PAIR, domain=FUSED, into=TO_FLOATS)
@expands(*PAIR, domain=FUSED)
def standard_pair(op: Editor, *inputs: Value) -> Value:
    """Use ONNX's QuantizeLinear or DequantizeLinear in place of ONNX Runtime's copy."""
    return op.make(op.node.op_type, *inputs, **op.attributes())


def _unpacked(packed: Array, bits: int) -> Array:
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return parts.reshape(len(packed), -1).astype(np.float32)


@expands("MatMulNBits", domain=FUSED)
def packed_matmul(op: Editor, *inputs: Value) -> Value:
    """Unpack a matmul's weights of 2, 4 or 8 bits, with a scale for each block of a column."""
    x, *weights, order, bias = padded(inputs, 6)
    packed, scales, zeros = map(op.constant, weights)
    if packed is None or scales is None or order:
        return None
    rows, columns, bits, block = map(op.attribute, ("K", "N", "bits", "block_size"))
    scales = scales.reshape(columns, -1)
    if zeros is None:
        zeros = np.full_like(scales, 2 ** (bits - 1))
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(zeros.reshape(columns, -1), bits)
    blocks = np.arange(rows) // block
    codes = _unpacked(packed.reshape(columns, -1), bits)[:, :rows]
    matrix = (codes - zeros.reshape(columns, -1)[:, blocks]) * scales[:, blocks]
    return op.plus(op.MatMul(x, matrix.T), bias)
