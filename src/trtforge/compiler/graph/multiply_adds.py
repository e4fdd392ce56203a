"""How much work each node of a graph does."""

import math
from collections.abc import Mapping, Sequence

from onnx import ModelProto, NodeProto

from trtforge.compiler.graph.observe import shapes_of
from trtforge.compiler.graph.walk import attribute, is_standard
from trtforge.core.tensors import Arrays, Shape

TENSOR_CORE_OPS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
RECURRENT = {"GRU", "LSTM", "RNN"}
MULTIPLIERS = {*TENSOR_CORE_OPS, *RECURRENT, "Attention", "DeformConv"}


def count_multiply_adds(
    model: ModelProto, feed: Arrays, libraries: Sequence[str] = ()
) -> dict[str, int]:
    """Count each node's multiply-adds, from the shapes that one run gives.

    Nodes inside a body are not counted here. A custom operator with a matrix among its weights is
    taken to multiply each row by that.
    """
    matrices = {t.name: math.prod(t.dims) for t in model.graph.initializer if len(t.dims) > 1}
    matmuls = [n for n in model.graph.node if n.op_type in MULTIPLIERS and is_standard(n)]
    custom = [n for n in model.graph.node if not is_standard(n) and matrices.keys() & {*n.input}]
    names = {name for node in matmuls for name in (*node.input[:3], node.output[0]) if name}
    if not (names := names | {node.input[0] for node in custom}):
        return {}
    shapes = shapes_of(model, names, feed, libraries)
    guessed = {
        node.name: math.prod(shapes[node.input[0]][:-1])
        * max(matrices.get(n, 0) for n in node.input)
        for node in custom
    }
    return {node.name: _multiply_adds(node, shapes) for node in matmuls} | guessed


def _multiply_adds(node: NodeProto, shapes: Mapping[str, Shape]) -> int:
    first, *rest = (shapes[name] for name in node.input[:3] if name)
    results = math.prod(shapes.get(node.output[0], ()))
    match node.op_type:
        case "Conv" | "DeformConv":
            return results * math.prod(rest[0][1:])
        case "ConvTranspose":
            return math.prod(first) * math.prod(rest[0][1:])
        case "Gemm":
            return results * first[0 if attribute(node, "transA", 0) else 1]
        case "MatMul":
            return results * first[-1]
        case "Attention":
            return (math.prod(first) + results) * rest[0][-2]
        case "Einsum":
            return _einsum_size(attribute(node, "equation").decode(), [first, *rest])
    return math.prod(first[:2]) * (math.prod(rest[0]) + math.prod(rest[1]))


def _einsum_size(equation: str, operands: Sequence[Shape]) -> int:
    sizes: dict[str, int] = {}
    for term, shape in zip(
        equation.replace(" ", "").split("->")[0].split(","), operands, strict=False
    ):
        head, _, tail = term.partition("...")
        end = len(shape) - len(tail)
        sizes |= dict(zip(head + tail, shape[: len(head)] + shape[end:], strict=True))
        sizes["..."] = max(sizes.get("...", 1), math.prod(shape[len(head) : end]))
    return math.prod(sizes.values()) if len(operands) > 1 else 0
