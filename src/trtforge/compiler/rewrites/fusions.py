"""Normalisation and GELU, which older exporters spell out in many nodes, as one node each."""

import math
from typing import Any

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.patterns import match


@rewrite("gelu", order=30, opset=20)
def fuse_gelu(op: ObservedEditor) -> None:
    """Replace x * (1 + erf(x / sqrt(2))) / 2, with the factors in any order, by a Gelu node."""
    for erf in op.nodes("Erf"):
        x, inner = op.unscaled(erf.inputs[0])
        readers = op.readers(erf.outputs[0])
        if not (_close(inner, math.sqrt(0.5)) and len(readers) == 1):
            continue
        node = readers[0]
        if node.op_type != "Add" or 1 not in map(op.scalar, node.inputs):
            continue
        factors, number = list[Value](), 1.0
        while len(readers := op.readers(node.outputs[0])) == 1 and readers[0].op_type == "Mul":
            (other,) = (each for each in readers[0].inputs if each is not node.outputs[0])
            node = readers[0]
            if (value := op.scalar(other)) is None:
                tensor, value = (x, 1.0) if other is x else op.unscaled(other)
                factors.append(tensor)
            number *= value
            if factors == [x] and _close(number, 0.5):
                op.replace(node, op.Gelu(x, name=node.name))
                break


@rewrite("tanh", order=40, approximate=True)
def gelu_by_tanh(op: ObservedEditor) -> None:
    """Compute GELU by tanh, to within 0.0005. A GPU has an instruction for that, but not erf."""
    for node in op.nodes("Gelu"):
        if attribute(node, "approximate", "none") == "none":
            op.replace(node, op.Gelu(node.inputs[0], name=node.name, approximate="tanh"))


def _normalisation(op: Any, x: Value, axes: Value, again: Value, two: Value, epsilon: Value) -> Any:
    from onnxscript.rewriter.pattern import OrValue

    centred = op.Sub(x, op.ReduceMean(x, axes, _outputs=["mean"]))
    square = OrValue([op.Mul(centred, centred), op.Pow(centred, two)])
    variance = op.ReduceMean(square, again, _outputs=["variance"])
    return op.Div(centred, op.Sqrt(op.Add(variance, epsilon)))


@rewrite("layernorm", order=20)
def fuse_layernorm(op: ObservedEditor) -> None:
    """Replace (x - mean) / sqrt(variance + epsilon), and a scale and shift, by a LayerNorm node."""
    for last in op.nodes("Div"):
        if not (found := match(op, _normalisation, last)):
            continue
        x, epsilon, power = found["x"], op.scalar(found["epsilon"]), found["two"]
        width = (op.fixed_sizes(x) or [0])[-1]
        if epsilon is None or not width or (power and op.scalar(power) != 2):
            continue
        if not all(_is_over_rows(op, found[mean].producer()) for mean in ("mean", "variance")):
            continue
        weights = {"Mul": np.ones(width, "f"), "Add": np.zeros(width, "f")}
        for operator in weights:
            readers = op.readers(last.outputs[0])
            if len(readers) == 1 and readers[0].op_type == operator:
                for weight in map(op.weight, readers[0].inputs):
                    if weight is not None and weight.shape == (width,):
                        last, weights[operator] = readers[0], weight
        norm = op.LayerNormalization(x, *weights.values(), name=last.name, epsilon=epsilon)
        op.replace(last, norm)


def _is_over_rows(op: ObservedEditor, mean: Node) -> bool:
    x, axes = mean.inputs
    return bool(attribute(mean, "keepdims", 1)) and op.scalar(axes) in (-1, len(op.shapes[x]) - 1)


def _close(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=1e-4)
