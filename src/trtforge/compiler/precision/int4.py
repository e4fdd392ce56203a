"""4-bit weights for matmuls, with one scale for each block along the summed axis."""

import numpy as np
from onnx import ModelProto, TensorProto

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.values import FLOAT, Value, attribute
from trtforge.core.tensors import Array

OPSET, INT4 = 21, TensorProto.INT4
BLOCKS = (128, 64)  # The sizes that TensorRT has.
# A block's peak maps to one of these. Clipping the peak a little can round the rest better.
PEAK_STEPS = (7, 7.5, 8, 9)
SMALLEST_SCALE = 2.0**-14  # Scales end up in fp16.


def with_int4_weights(source: ModelProto) -> ModelProto:
    """Return a model with a Q/DQ pair on each matmul's weights, where whole blocks fit."""
    return edited(source, _quantize_weights, opset=OPSET)


def _quantize_weights(op: Editor) -> None:
    for node in op.nodes("Gemm", "MatMul"):
        weight: Value = node.inputs[1]
        shape, axis = op.weight_shape(weight), attribute(node, "transB", 0)
        if len(shape) != 2 or weight.dtype != FLOAT or shape[axis] % BLOCKS[-1]:
            continue
        block, name = next(size for size in BLOCKS if shape[axis] % size == 0), f"{node.name}/int4"
        scale = op.tensor(_scales(np.asarray(op.weight(weight)), axis, block), f"{name}_scale")
        blocks = {"axis": axis, "block_size": block}
        codes = op.QuantizeLinear(weight, scale, into=f"{name}_q", output_dtype=INT4, **blocks)
        op.set_input(node, 1, op.DequantizeLinear(codes, scale, into=f"{name}_dq", **blocks))


def _scales(weight: Array, axis: int, block: int) -> Array:
    rows = np.moveaxis(weight, axis, -1)
    blocks = rows.reshape(len(rows), -1, block)
    peak = np.abs(blocks).max(-1, keepdims=True)
    scales = np.stack([np.maximum(peak / step, SMALLEST_SCALE) for step in PEAK_STEPS])
    errors = [(((blocks / s).round().clip(-8, 7) * s - blocks) ** 2).sum(-1) for s in scales]
    best = np.take_along_axis(scales[..., 0], np.argmin(errors, 0)[None], 0)[0]
    return np.moveaxis(best, -1, axis).astype(np.float32)
