"""TensorRT adds up the terms of an fp16 convolution or matmul in fp16.

It rounds the running total after every 16 terms, so a long sum has a larger error than one
rounding of its result leaves. Emulation adds that error, and repair removes it from matmuls.
A transposed convolution has shown no such error.
"""

import math
from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.walk import attribute, graphs, nodes
from trtforge.compiler.graph.widen import FLOAT, cast

HALF = TensorProto.FLOAT16
# So many terms add the error of one rounding, and errors add in squares. Measured on an H200.
TERMS_FOR_A_ROUNDING = 32
MATMULS = ("Gemm", "MatMul")


def long_sums(model: ModelProto, kind: int = HALF) -> dict[str, int]:
    """Return the number of terms of each layer that has weights of a type, and a long sum."""
    shapes = {t.name: list(t.dims) for graph in graphs(model.graph) for t in graph.initializer}
    types, quantized, found = edit.element_types(model), set[str](), {}
    for node in nodes(model.graph):
        if node.op_type in ("Cast", "DequantizeLinear", "QuantizeLinear"):
            if node.input[0] in shapes:
                shapes[node.output[0]] = shapes[node.input[0]]
            elif node.op_type == "DequantizeLinear":
                quantized.add(node.output[0])
        elif node.op_type == "Transpose" and (shape := shapes.get(node.input[0])):
            order = attribute(node, "perm", range(len(shape))[::-1])
            shapes[node.output[0]] = [shape[axis] for axis in order]
        elif node.output and types.get(node.output[0]) == kind and quantized.isdisjoint(node.input):
            found[node.name] = _terms(node, shapes)
    return {name: terms for name, terms in found.items() if terms > TERMS_FOR_A_ROUNDING}


def sum_error(exact: str, result: str, terms: int) -> list[NodeProto]:
    """Return nodes that add a long sum's error to its exact value, for a graph in fp32.

    The error of rounding the value once is as good as random, so it is magnified to that size.
    """
    steps = [f"{result}/{step}" for step in ("half", "wide", "residue", "gain", "error")]
    half, wide, residue, gain, error = steps
    factor = numpy_helper.from_array(np.array(math.sqrt(terms / TERMS_FOR_A_ROUNDING), "f"))
    return [
        helper.make_node("Constant", [], [gain], value=factor),
        cast(exact, half, HALF),
        cast(half, wide, FLOAT),
        helper.make_node("Sub", [wide, exact], [residue]),
        helper.make_node("Mul", [residue, gain], [error]),
        helper.make_node("Add", [error, exact], [result]),
    ]


def widenable(model: ModelProto, sums: Collection[str]) -> set[str]:
    """Return those of these layers that can add up in fp32, which are the plain matmuls."""
    matmuls = (node for node in nodes(model.graph) if node.op_type in MATMULS)
    return {n.name for n in matmuls if n.name in sums and attribute(n, "beta", 1.0) == 1}


def _terms(node: NodeProto, weights: dict[str, list[int]]) -> int:
    """The length of a node's sums, or 0 if it multiplies by no weight."""
    left, right = (weights.get(name) for name in [*node.input, "", ""][:2])
    if node.op_type == "Conv" and right:
        return math.prod(right[1:])
    if node.op_type == "Gemm" and right:
        return right[attribute(node, "transB", 0)]
    if node.op_type == "MatMul" and right:
        return right[-2:][0]
    return left[-1] if node.op_type == "MatMul" and left else 0
