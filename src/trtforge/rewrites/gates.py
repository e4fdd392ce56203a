"""Squeeze and excitation after a depthwise convolution, with one copy of the image fewer."""

import numpy as np
from onnx import NodeProto

from trtforge.graph.walk import attribute
from trtforge.rewrites.draft import Draft

POOLS = {"GlobalAveragePool", "ReduceMean"}


def recompute_under_gates(draft: Draft) -> None:
    """Compute SiLU once for the mean and again for the gate, rather than store it in between.

    The second is written with tanh, or TensorRT would see that they are the same.
    """
    for silu in draft.nodes("Mul"):
        x, readers = _under_silu(draft, silu), draft.readers[silu.output[0]]
        convolution, gates = draft.source(x, "Conv"), [n for n in readers if n.op_type == "Mul"]
        pooled = len(readers) == 2 and POOLS & {node.op_type for node in readers}
        # Any other convolution applies its activation itself.
        if convolution and attribute(convolution, "group", 1) > 1 and pooled and gates:
            half = draft.add("Mul", x, np.array(0.5, "f"))
            again = draft.add(
                "Mul", half, draft.add("Add", draft.add("Tanh", half), np.ones((), "f"))
            )
            draft.like(gates[0], *(again if n == silu.output[0] else n for n in gates[0].input))
            draft.replace(gates[0])


def _under_silu(draft: Draft, node: NodeProto) -> str:
    for x, other in (node.input, reversed(node.input)):
        if (sigmoid := draft.source(other, "Sigmoid")) and sigmoid.input[0] == x:
            return x
    return ""
