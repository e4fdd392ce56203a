"""A gain and a shift for each channel, folded into the weights of the matmul before them."""

from dataclasses import dataclass

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute
from trtforge.compiler.rewrites import rewrite
from trtforge.core.tensors import Array


@dataclass
class Affine:
    """What a run of nodes that ends in `last` does to each channel."""

    last: Node
    gain: Array
    shift: Array


@rewrite("scales", order=60)
def fold_scales(op: ObservedEditor) -> None:
    """Fold frozen batch norms and layer scales, which exporters leave apart, into weights."""
    for node in op.nodes("Conv", "ConvTranspose", "Gemm", "MatMul"):
        shape, filters = op.weight_shape(node.inputs[1]), _filter_axis(node)
        plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        grouped = node.op_type == "ConvTranspose" and attribute(node, "group", 1) > 1
        is_matmul = node.op_type == "MatMul"
        if not (shape and plain) or grouped or (is_matmul and len(shape) != 2):
            continue
        biases = [op.weight(each) for each in node.inputs[2:] if each]
        bias = biases[0] if biases else np.zeros(1)
        steps = _affine_after(op, node, -1 if is_matmul else 1)
        # A MatMul has no bias of its own, so a shift alone stays as it is.
        idle = steps.last is node or (is_matmul and (steps.gain == 1).all())
        if idle or bias is None or bias.ndim > 1:
            continue
        gain = np.expand_dims(steps.gain, [axis for axis in range(len(shape)) if axis != filters])
        weight = (op.weight(node.inputs[1]) * gain).astype("f")
        bias = (bias * steps.gain + steps.shift).astype("f")
        y = op.like(node, node.inputs[0], weight, *([] if is_matmul else [bias]))
        op.replace(steps.last, op.Add(y, bias) if is_matmul and bias.any() else y)


def _affine_after(op: ObservedEditor, node: Node, axis: int) -> Affine:
    """Return the gains and shifts after a node, while nothing else reads what is in between."""
    shape = op.shapes[node.outputs[0]]
    axis %= len(shape)
    found = Affine(node, np.ones(shape[axis]), np.zeros(shape[axis]))
    while (reader := op.only_reader(x := found.last.outputs[0])) and op.is_float(x):
        if (step := _step(op, reader, x, axis)) is None:
            break
        gain, shift = step
        found = Affine(reader, found.gain * gain, found.shift * gain + shift)
    return found


def _step(op: ObservedEditor, node: Node, x: Value, axis: int) -> tuple[Array, Array] | None:
    others = [op.weight(each) for each in node.inputs if each is not x]
    weights = [each.astype("d") for each in others if each is not None]
    if not weights or len(weights) < len(node.inputs) - 1 or len(node.outputs) > 1:
        return None
    if node.op_type == "BatchNormalization" and axis == 1:
        gain, shift, mean, variance = weights
        gain = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return gain, shift - mean * gain
    shape, values = op.shapes[x], weights[0].ravel()
    sizes = (1,) * (len(shape) - weights[0].ndim) + weights[0].shape
    by_channel = len(sizes) == len(shape) and values.size == sizes[axis] in (1, shape[axis])
    if not (by_channel and np.isfinite(values).all()):
        return None
    one, zero = np.ones(1), np.zeros(1)
    match node.op_type, node.inputs[0] is x:
        case "Mul", _:
            return values, zero
        case "Div", True if values.all():
            return 1 / values, zero
        case "Add", _:
            return one, values
        case "Sub", is_first:
            return (one, -values) if is_first else (-one, values)
    return None


def _filter_axis(node: Node) -> int:
    return 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
