"""Squeeze and excitation, with one copy of the image fewer."""

import math

import numpy as np
from onnx import NodeProto

from trtforge.graph.walk import attribute
from trtforge.rewrites.draft import Draft

SMALL_IMAGE = 256  # A pool over more pixels at once leaves too few sums to run side by side.


def lighten_gates(draft: Draft) -> None:
    """Where an image is both averaged and scaled, neither needs a copy of its own."""
    for mean in (n for n in draft.nodes("GlobalAveragePool", "ReduceMean") if _is_global(draft, n)):
        image = mean.input[0]
        gate = next((node for node in draft.readers[image] if node.op_type == "Mul"), None)
        x = _under_silu(draft, image)
        convolution = draft.source(x, "Conv")
        if not (gate and draft.wants(gate)):
            continue
        if convolution and attribute(convolution, "group", 1) > 1:
            _recompute_silu(draft, gate, image, x)
        else:
            _pool(draft, mean)


def _recompute_silu(draft: Draft, gate: NodeProto, silu: str, x: str) -> None:
    """Once for the mean and again for the gate: by tanh, or TensorRT would store the first."""
    half = draft.add("Mul", x, np.array(0.5, "f"))
    again = draft.add("Mul", half, draft.add("Add", draft.add("Tanh", half), np.ones((), "f")))
    draft.like(gate, *(again if name == silu else name for name in gate.input))
    draft.replace(gate)


def _pool(draft: Draft, mean: NodeProto) -> None:
    """A pool reads the layout that a convolution writes, and a mean does not."""
    x, sides = mean.input[0], draft.fixed_sizes(mean.input[0])[2:]
    if not (sides and all(sides)):
        return
    for window in [sides] if math.prod(sides) <= SMALL_IMAGE else [[sides[0], 1], [1, sides[1]]]:
        x = draft.add("AveragePool", x, name=mean.name, kernel_shape=window)
    if not attribute(mean, "keepdims", 1):
        draft.add("Flatten", x)
    draft.replace(mean)


def _is_global(draft: Draft, mean: NodeProto) -> bool:
    if len(draft.shapes[mean.input[0]]) != 4 or not draft.is_float(mean.input[0]):
        return False
    axes = draft.constant("".join(mean.input[1:]))
    return mean.op_type != "ReduceMean" or (axes is not None and sorted(axes % 4) == [2, 3])


def _under_silu(draft: Draft, name: str) -> str:
    node = draft.source(name, "Mul")
    for x, other in (node.input, reversed(node.input)) if node else ():
        if (sigmoid := draft.source(other, "Sigmoid")) and sigmoid.input[0] == x:
            return x
    return ""
