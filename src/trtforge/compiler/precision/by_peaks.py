"""8-bit pairs on each product with weights, scaled by the peaks that lowering has measured.

ModelOpt's time grows with the square of a graph's size, and it passes over narrow products. This is
for the graphs where either matters, or where only weights will stay in 8 bits. Its scales are those
of ModelOpt's `max` method.
"""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.walk import attribute
from trtforge.core.tensors import Array

TYPES = {"int8": (np.int8, 127), "fp8": (ml_dtypes.float8_e4m3fn, 448)}
NARROWEST = 16  # Below this a product gains nothing from 8 bits.


def with_eight_bits(
    source: ModelProto, precision: str, peaks: Mapping[str, float], narrowest: int = NARROWEST
) -> ModelProto:
    """One scale for each activation, and one for each output channel of a weight."""
    model, (dtype, most) = edit.copy(source), TYPES[precision]
    weights = {tensor.name: tensor for tensor in source.graph.initializer}
    nodes, paired = list[NodeProto](), dict[tuple[str, int | None], str]()

    def pair(name: str, peak: Array, axis: int | None) -> str:
        if (name, axis) not in paired:
            at = paired[name, axis] = f"{name}/{precision}_{len(paired)}"
            scale = np.where(peak > 0, peak / most, 1).astype(np.float32)
            factors = {f"{at}/scale": scale, f"{at}/zero": np.zeros(scale.shape, dtype)}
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
        x, w = [*node.input, "", ""][:2]
        axis = (
            _output_axis(node, len(weights[w].dims)) if w in weights and x not in weights else None
        )
        if axis is not None and x in peaks and min(weights[w].dims[:2]) >= narrowest:
            sizes = np.abs(np.moveaxis(files.values(weights[w]), axis, 0))
            by_channel = sizes.reshape(len(sizes), -1).max(1)
            node.input[:2] = pair(x, np.array(peaks[x]), None), pair(w, by_channel, axis)
        nodes.append(node)
    edit.set_nodes(model.graph, nodes)
    return model


def _output_axis(node: NodeProto, rank: int) -> int | None:
    if node.op_type == "Conv" or (node.op_type == "Gemm" and attribute(node, "transB")):
        return 0
    return 1 if node.op_type in ("Gemm", "MatMul") and rank == 2 else None
