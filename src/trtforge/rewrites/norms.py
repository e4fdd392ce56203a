"""Normalisation between convolutions, in forms that need no change of layout.

TensorRT convolves with the channels last, and its kernel for InstanceNormalization has them first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto

from trtforge.graph.walk import attribute
from trtforge.graph.widen import STAYS_FP32
from trtforge.rewrites.draft import Draft, ints
from trtforge.rewrites.scales import Affine, affine_after
from trtforge.tensors import Array

GROUPNORM_OPSET = 21


@dataclass
class Norm:
    node: NodeProto
    source: str
    groups: int
    after: Affine


def fuse_groupnorm(draft: Draft) -> None:
    """Exporters write it as InstanceNormalization between two Reshape nodes."""
    for norm in _norms(draft):
        if 1 < norm.groups < len(norm.after.gain):
            weights = norm.after.gain.astype("f"), norm.after.shift.astype("f")
            given = {"epsilon": attribute(norm.node, "epsilon", 1e-5), "num_groups": norm.groups}
            draft.add("GroupNormalization", norm.source, *weights, name=norm.node.name, **given)
            draft.replace(norm.after.last)
            draft.needs_opset = GROUPNORM_OPSET


def spell_instancenorm(draft: Draft) -> None:
    """As arithmetic, it fuses with the activation that follows."""
    for norm in _norms(draft):
        if norm.groups == len(norm.after.gain):
            axes = range(2, len(draft.shapes[norm.source]))
            gain, shift = (
                np.expand_dims(each, [*range(1, len(axes) + 1)]).astype("f")
                for each in (norm.after.gain, norm.after.shift)
            )
            normalised(draft, norm.node, norm.source, ints(*axes), gain, shift)
            draft.replace(norm.after.last)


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


def _norms(draft: Draft) -> Iterator[Norm]:
    for node in draft.nodes("InstanceNormalization"):
        gain, shift = map(draft.constant, node.input[1:])
        if gain is None or shift is None:
            continue
        source, last = node.input[0], node
        before, readers = draft.source(source, "Reshape"), draft.readers[node.output[0]]
        if before and draft.is_private(node.output[0]) and readers[0].op_type == "Reshape":
            shape = draft.shapes[before.input[0]]
            restored = shape == draft.shapes[readers[0].output[0]] and len(shape) > 2
            if restored and shape[0] == draft.shapes[source][0] and shape[1] % len(gain) == 0:
                source, last = before.input[0], readers[0]
        after = affine_after(draft, last, 1)
        own_gain, own_shift = (np.repeat(a, len(after.gain) // len(a)) for a in (gain, shift))
        whole = Affine(after.last, own_gain * after.gain, own_shift * after.gain + after.shift)
        yield Norm(node, source, len(gain), whole)
