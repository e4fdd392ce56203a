"""Normalisation between convolutions, in a form that needs no change of layout.

TensorRT convolves with the channels last, and its kernel for InstanceNormalization has them first.
"""

from functools import partial

import numpy as np
from onnx import NodeProto

from trtforge.graph.walk import attribute
from trtforge.graph.widen import STAYS_FP32
from trtforge.rewrites.draft import Draft, ints
from trtforge.tensors import Array


def spell_instancenorm(draft: Draft) -> None:
    """As arithmetic, it fuses with the activation that follows."""
    for node in draft.nodes("InstanceNormalization"):
        weights = [each for each in map(draft.constant, node.input[1:]) if each is not None]
        # Between two Reshape nodes it is a group norm, for which TensorRT has a good kernel.
        grouped = (before := draft.source(node.input[0], "Reshape")) and (
            draft.shapes[before.input[0]][:2] != draft.shapes[node.input[0]][:2]
        )
        if len(weights) == 2 and not grouped:
            axes = range(2, len(draft.shapes[node.input[0]]))
            affine = (each.reshape(-1, *[1] * len(axes)) for each in weights)
            normalised(draft, node, node.input[0], ints(*axes), *affine)
            draft.replace(node)


def normalised(draft: Draft, node: NodeProto, x: str, axes: Array, *affine: Array) -> str:
    """Stage what a node of normalisation does, over these axes, with its statistics in fp32."""
    exact = partial(draft.add, name=f"{STAYS_FP32}{node.name}")
    centred = exact("Sub", x, exact("ReduceMean", x, axes))
    variance = exact("ReduceMean", exact("Mul", centred, centred), axes)
    epsilon = np.array(attribute(node, "epsilon", 1e-5), "f")
    x = exact("Div", centred, exact("Sqrt", exact("Add", variance, epsilon)))
    for operator, weight in zip(("Mul", "Add"), affine, strict=False):
        x = draft.add(operator, x, weight, name=node.name)
    return x
