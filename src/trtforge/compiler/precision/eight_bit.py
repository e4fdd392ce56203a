"""Inserting the QuantizeLinear and DequantizeLinear (Q/DQ) pairs of int8 and fp8."""

from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.precision.operands import Operand, channel_axis
from trtforge.core.tensors import Array

TYPES = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}
LARGEST = {"int8": 127, "fp8": 448}
# fp8 is as precise at 36 as at 448, and there a value may pass its calibrated range 12 times over.
WITH_HEADROOM = LARGEST | {"fp8": 36}


def with_eight_bits(
    source: ModelProto,
    precision: str,
    operands: Collection[Operand],
    ranges: Mapping[str, float],
    headroom: bool = True,
) -> ModelProto:
    """A copy in which these operands are read through Q/DQ pairs, with symmetric scales.

    A weight has a scale for each output channel where it can. Any other tensor has one scale, from
    its entry in `ranges`. All readers of a tensor share its pair.
    """
    model, top = edit.copy(source), (WITH_HEADROOM if headroom else LARGEST)[precision]
    weights = {tensor.name: tensor for tensor in source.graph.initializer}
    nodes, paired = list[NodeProto](), dict[tuple[str, int | None], str]()

    def peak(name: str, axis: int | None) -> Array:
        if axis is None:
            return np.array(ranges[name])
        sizes = np.abs(np.moveaxis(files.values(weights[name]), axis, 0))
        return sizes.reshape(len(sizes), -1).max(1)

    def pair(name: str, axis: int | None) -> str:
        if (name, axis) not in paired:
            at = paired[name, axis] = f"{name}/{precision}_{len(paired)}"
            scale = (peak(name, axis) / top).astype(np.float32)
            factors = {
                f"{at}/scale": np.where(scale > 0, scale, np.float32(1)),
                f"{at}/zero": np.zeros(scale.shape, TYPES[precision]),
            }
            model.graph.initializer.extend(
                numpy_helper.from_array(a, n) for n, a in factors.items()
            )
            for operator, read, made in (
                ("Quantize", name, f"{at}/q"),
                ("Dequantize", f"{at}/q", at),
            ):
                nodes.append(
                    helper.make_node(f"{operator}Linear", [read, *factors], [made], made, axis=axis)
                )
        return paired[name, axis]

    for node in model.graph.node:
        axis = channel_axis(node, weights)
        for index, name in enumerate(node.input):
            if Operand(node.name, index, name) in operands:
                node.input[index] = pair(name, axis if index == 1 else None)
        nodes.append(node)
    edit.set_nodes(model.graph, nodes)
    return model
