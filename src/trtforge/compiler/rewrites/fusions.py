"""Normalisation and GELU, which older exporters spell out in many nodes, as one node each."""

import math

import numpy as np

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.draft import Draft

GELU_OPSET = 20


def fuse_gelu(draft: Draft) -> None:
    """x * (1 + erf(x / sqrt(2))) / 2, with the factors in any order."""
    for erf in draft.nodes("Erf"):
        x, inner = draft.unscaled(erf.input[0])
        readers = draft.readers[erf.output[0]]
        if not (_close(inner, math.sqrt(0.5)) and len(readers) == 1):
            continue
        node = readers[0]
        if node.op_type != "Add" or 1 not in map(draft.scalar, node.input):
            continue
        factors, number = list[str](), 1.0
        while len(readers := draft.readers[node.output[0]]) == 1 and readers[0].op_type == "Mul":
            others = [name for name in readers[0].input if name != node.output[0]]
            node = readers[0]
            for other in others:
                if (value := draft.scalar(other)) is not None:
                    number *= value
                else:
                    tensor, value = (x, 1.0) if other == x else draft.unscaled(other)
                    factors, number = [*factors, tensor], number * value
            if factors == [x] and _close(number, 0.5):
                draft.add("Gelu", x, name=node.name)
                draft.replace(node)
                draft.needs_opset = GELU_OPSET
                break


def gelu_by_tanh(draft: Draft) -> None:
    """Within 0.0005 of the exact GELU. A GPU has an instruction for tanh, and none for erf."""
    for node in draft.nodes("Gelu"):
        if attribute(node, "approximate", b"none") == b"none":
            draft.add("Gelu", node.input[0], name=node.name, approximate="tanh")
            draft.replace(node)


def fuse_layernorm(draft: Draft) -> None:
    """(x - mean) / sqrt(variance + epsilon) over the last axis, with the scale and shift after."""
    for divide in draft.nodes("Div"):
        centred, root = draft.source(divide.input[0], "Sub"), draft.source(divide.input[1], "Sqrt")
        guard = root and draft.source(root.input[0], "Add")
        if not (centred and guard) or (epsilon := draft.scalar(guard.input[1])) is None:
            continue
        x, square = centred.input[0], draft.source(_meaned(draft, guard.input[0]), "Mul", "Pow")
        if not square or _meaned(draft, centred.input[1]) != x:
            continue
        base, power = square.input
        squares = power == base if square.op_type == "Mul" else draft.scalar(power) == 2
        if not (squares and base == centred.output[0] and (sizes := draft.fixed_sizes(x))):
            continue
        if not sizes[-1]:
            continue
        last, weights = divide, {"Mul": np.ones(sizes[-1], "f"), "Add": np.zeros(sizes[-1], "f")}
        for operator in weights:
            readers = draft.readers[last.output[0]]
            if len(readers) == 1 and readers[0].op_type == operator:
                for weight in map(draft.constant, readers[0].input):
                    if weight is not None and weight.shape == (sizes[-1],):
                        last, weights[operator] = readers[0], weight
        draft.add("LayerNormalization", x, *weights.values(), name=last.name, epsilon=epsilon)
        draft.replace(last)


def _meaned(draft: Draft, name: str) -> str:
    """The tensor of which this is the mean over the last axis, if there is one."""
    node = draft.source(name, "ReduceMean")
    if not node or len(node.input) < 2 or not attribute(node, "keepdims", 1):
        return ""
    is_last = draft.scalar(node.input[1]) in (-1, len(draft.shapes[node.input[0]]) - 1)
    return node.input[0] if is_last else ""


def _close(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=1e-4)
