"""Joining and cutting channels, in the forms in which TensorRT copies least."""

from collections import defaultdict

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Value, attribute
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.activations import Activation, activation_after
from trtforge.compiler.rewrites.convolutions import (
    ALIGNMENT,
    has_fixed_bias,
    plain_convolutions,
    whole_bias,
)
from trtforge.core.tensors import Array


@rewrite("nested", order=66)
def nest_concatenations(op: ObservedEditor) -> None:
    """Where a Concat repeats the start of an earlier one, as in a dense block, extend that one.

    TensorRT then keeps them all in one buffer, and copies nothing twice.
    """
    earlier: dict[tuple[int, tuple[Value, ...]], Value] = {}
    for node in op.nodes("Concat"):
        axis, parts, y = attribute(node, "axis"), tuple(node.inputs), node.outputs[0]
        if y.is_graph_output():  # A model's parts meet at outputs, and share nothing else.
            continue
        starts = (n for n in range(len(parts) - 1, 1, -1) if (axis, parts[:n]) in earlier)
        if op.is_float(y) and (length := next(starts, 0)):
            op.replace(node, y := op.like(node, earlier[axis, parts[:length]], *parts[length:]))
        earlier[axis, parts] = y


@rewrite("siblings", order=65)
def merge_siblings(op: ObservedEditor) -> None:
    """Write like convolutions of one tensor as one, which reads it once."""
    families = defaultdict[tuple[object, ...], list[tuple[Activation, Array]]](list)
    for node, weight in plain_convolutions(op):
        activation = activation_after(op, node)
        # After any other activation, each share of the result would be copied out.
        fits = activation.is_built_in and not len(weight) % ALIGNMENT
        x: Value = node.inputs[0]
        if fits and has_fixed_bias(op, node) and not x.is_graph_output():
            window = *attribute(node, "strides", [1, 1]), *attribute(node, "pads", [0] * 4)
            kind = weight.shape[2:], window, len(activation.nodes)
            families[x, *kind].append((activation, weight))
    for family in families.values():
        members, weights = zip(*family, strict=True)
        if len(members) == 1 or not op.wants(first := members[0].layer):
            continue
        bias = np.concatenate([whole_bias(op, member.layer) for member in members])
        y = members[0].apply(op, op.like(first, first.inputs[0], np.concatenate(weights), bias))
        op.insert_after(first.inputs[0])
        ends = np.cumsum([len(weight) for weight in weights])
        for member, weight, end in zip(members, weights, ends, strict=True):
            op.replace(member.last, op.Slice(y, [end - len(weight)], [end], [1]))
