"""A gain and a shift for each channel, folded into the weights of the product before them."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.draft import Draft
from trtforge.core.tensors import Array


@dataclass
class Affine:
    """What a run of nodes that ends in `last` does to each channel."""

    last: NodeProto
    gain: Array
    shift: Array


def fold_scales(draft: Draft) -> None:
    """Frozen batch norms and layer scales are such steps, which exporters leave apart."""
    for node in draft.nodes("Conv", "ConvTranspose", "Gemm", "MatMul"):
        shape, filters = draft.weight_shape(node.input[1]), _filter_axis(node)
        plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        grouped = node.op_type == "ConvTranspose" and attribute(node, "group", 1) > 1
        is_matmul = node.op_type == "MatMul"
        if not (shape and plain) or grouped or (is_matmul and len(shape) != 2):
            continue
        biases = [draft.constant(name) for name in node.input[2:] if name]
        bias = biases[0] if biases else np.zeros(1)
        steps = _affine_after(draft, node, -1 if is_matmul else 1)
        # A MatMul has no bias of its own, so a shift alone stays as it is.
        idle = steps.last is node or (is_matmul and (steps.gain == 1).all())
        if idle or bias is None or bias.ndim > 1:
            continue
        gain = np.expand_dims(steps.gain, [axis for axis in range(len(shape)) if axis != filters])
        weight = (draft.constant(node.input[1]) * gain).astype("f")
        bias = (bias * steps.gain + steps.shift).astype("f")
        x = draft.like(node, node.input[0], weight, *[bias] * (not is_matmul))
        if is_matmul and bias.any():
            draft.add("Add", x, bias)
        draft.replace(steps.last)


def _affine_after(draft: Draft, node: NodeProto, axis: int) -> Affine:
    """The gains and shifts that follow a node, while nothing else reads what is in between."""
    shape = draft.shapes[node.output[0]]
    axis %= len(shape)
    found = Affine(node, np.ones(shape[axis]), np.zeros(shape[axis]))
    while draft.is_private(name := found.last.output[0]) and draft.is_float(name):
        (reader,) = draft.readers[name]
        if (step := _step(draft, reader, name, axis)) is None:
            break
        gain, shift = step
        found = Affine(reader, found.gain * gain, found.shift * gain + shift)
    return found


def _step(draft: Draft, node: NodeProto, name: str, axis: int) -> tuple[Array, Array] | None:
    others = [draft.constant(each) for each in node.input if each != name]
    weights = [each.astype("d") for each in others if each is not None]
    if not weights or len(weights) < len(node.input) - 1 or len(node.output) > 1:
        return None
    if node.op_type == "BatchNormalization" and axis == 1:
        gain, shift, mean, variance = weights
        gain = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return gain, shift - mean * gain
    shape, values = draft.shapes[name], weights[0].ravel()
    sizes = (1,) * (len(shape) - weights[0].ndim) + weights[0].shape
    by_channel = len(sizes) == len(shape) and values.size == sizes[axis] in (1, shape[axis])
    if not (by_channel and np.isfinite(values).all()):
        return None
    one, zero = np.ones(1), np.zeros(1)
    match node.op_type, node.input[0] == name:
        case "Mul", _:
            return values, zero
        case "Div", True if values.all():
            return 1 / values, zero
        case "Add", _:
            return one, values
        case "Sub", is_first:
            return (one, -values) if is_first else (-one, values)
    return None


def _filter_axis(node: NodeProto) -> int:
    return 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
