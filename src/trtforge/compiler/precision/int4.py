"""4-bit weights for matrix products, with one scale for each block along the summed axis."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.normalize import at_least_opset
from trtforge.compiler.graph.walk import attribute
from trtforge.core.tensors import Array

OPSET = 21
BLOCKS = (128, 64)  # The sizes that TensorRT has.
# A block's peak maps to one of these. Clipping the peak a little can round the rest better.
PEAK_STEPS = (7, 7.5, 8, 9)
SMALLEST_SCALE = 2.0**-14  # Scales end up in fp16.


def with_int4_weights(source: ModelProto) -> ModelProto:
    """A copy with a Q/DQ pair on each product's weights, where whole blocks fit."""
    model = at_least_opset(source, OPSET)
    graph, rewritten = model.graph, []
    weights = {t.name: t for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    for node in graph.node:
        weight = weights.get(node.input[1]) if node.op_type in ("Gemm", "MatMul") else None
        axis = attribute(node, "transB", 0)
        if weight is not None and len(weight.dims) == 2 and weight.dims[axis] % BLOCKS[-1] == 0:
            block = next(size for size in BLOCKS if weight.dims[axis] % size == 0)
            scale, packed, restored = (f"{node.name}/int4_{part}" for part in ("scale", "q", "dq"))
            scales = _scales(files.values(weight), axis, block)
            graph.initializer.append(numpy_helper.from_array(scales, scale))
            how: dict[str, Any] = {"axis": axis, "block_size": block}
            to_int4: dict[str, Any] = how | {"output_dtype": TensorProto.INT4}
            rewritten += [
                helper.make_node(
                    "QuantizeLinear", [weight.name, scale], [packed], packed, **to_int4
                ),
                helper.make_node("DequantizeLinear", [packed, scale], [restored], restored, **how),
            ]
            node.input[1] = restored
        rewritten.append(node)
    edit.set_nodes(graph, rewritten)
    return model


def _scales(weight: Array, axis: int, block: int) -> Array:
    rows = np.moveaxis(weight, axis, -1)
    blocks = rows.reshape(len(rows), -1, block)
    peak = np.abs(blocks).max(-1, keepdims=True)
    scales = np.stack([np.maximum(peak / step, SMALLEST_SCALE) for step in PEAK_STEPS])
    errors = [(((blocks / s).round().clip(-8, 7) * s - blocks) ** 2).sum(-1) for s in scales]
    best = np.take_along_axis(scales[..., 0], np.argmin(errors, 0)[None], 0)[0]
    return np.moveaxis(best, -1, axis).astype(np.float32)
