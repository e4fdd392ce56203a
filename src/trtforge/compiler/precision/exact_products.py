"""Short matmuls as multiplications and sums, which keep every digit of fp32.

A matmul that is kept in fp32 still rounds its operands to TF32, which has the digits of fp16.
TensorRT-RTX can turn that off only for a whole process.
"""

import math
from collections.abc import Collection, Mapping

from onnx import ModelProto, NodeProto

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.values import Node, Value, attribute
from trtforge.compiler.graph.walk import attribute as proto_attribute
from trtforge.core.tensors import Shape

PRODUCTS = {"Einsum", "Gemm", "MatMul"}
# A longer sum is too slow off the tensor cores. Without a weight, its length may grow with a shape.
MOST_TERMS, MOST_TERMS_WITH_NO_WEIGHT = 16, 4


def is_short(node: NodeProto, shapes: Mapping[str, Shape], most: int = MOST_TERMS) -> bool:
    """Return whether a node can be written out, with sums of at most so many terms."""
    if node.op_type not in PRODUCTS or len(node.input) < 2:
        return False
    first, second = (shapes[name] for name in node.input[:2])
    if node.op_type == "Einsum":
        terms = _letters(proto_attribute(node, "equation").decode(), len(first), len(second))
        if terms is None:
            return False
        sizes = dict(zip(terms[0] + terms[1], first + second, strict=True))
        return math.prod(size for axis, size in sizes.items() if axis not in terms[2]) <= most
    return first[0 if proto_attribute(node, "transA") else -1] <= most


def with_exact_products(
    model: ModelProto, names: Collection[str], shapes: Mapping[str, Shape]
) -> tuple[ModelProto, set[str]]:
    """Write out some short matmuls. Return the graph, and the nodes that took their places.

    The multiplication has the name of its matmul.
    """
    made: set[str] = set()

    def write_out(op: Editor) -> None:
        for node in (node for node in op.nodes(*PRODUCTS) if node.name in names):
            op.visit(node)
            ranks = [len(shapes[value.name]) for value in node.inputs[:2] if value and value.name]
            made.update(str(each.name) for each in op.replace(node, _written_out(op, node, ranks)))

    return (edited(model, write_out) if names else model), made


def _written_out(op: Editor, node: Node, ranks: list[int]) -> Value:
    terms = _letters(_equation(node, ranks), *ranks)
    assert terms is not None
    *operands, result = terms
    axes = [*result, *sorted({*operands[0], *operands[1]} - {*result})]

    def aligned(x: Value, own: list[str]) -> Value:
        order = [own.index(axis) for axis in axes if axis in own]
        x = x if order == sorted(order) else op.Transpose(x, perm=order)
        lacking = [at for at, axis in enumerate(axes) if axis not in own]
        return op.Unsqueeze(x, lacking) if lacking else x

    total = op.Mul(*map(aligned, node.inputs[:2], operands), name=node.name)
    if summed := list(range(len(result), len(axes))):
        total = op.ReduceSum(total, summed, keepdims=0)

    def scaled(x: Value, factor: str) -> Value:
        return x if attribute(node, factor, 1.0) == 1 else op.Mul(x, attribute(node, factor))

    biases = (scaled(bias, "beta") for bias in node.inputs[2:] if bias)
    return op.plus(scaled(total, "alpha"), *biases)


def _equation(node: Node, ranks: list[int]) -> str:
    if node.op_type == "Einsum":
        return attribute(node, "equation")
    if node.op_type == "Gemm":
        first = "ki" if attribute(node, "transA") else "ik"
        return f"{first},{'jk' if attribute(node, 'transB') else 'kj'}->ij"
    rows, columns = ("i" if ranks[0] > 1 else ""), ("j" if ranks[1] > 1 else "")
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def _letters(equation: str, *ranks: int) -> list[list[str]] | None:
    """The axes of two operands and their result. None for a diagonal, or another count of operands.

    The axes of an ellipsis are numbered from its end, since they broadcast from there.
    """
    given, arrow, result = equation.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != 2:
        return None
    if not arrow:
        once = sorted(axis for axis in given if axis.isalpha() and given.count(axis) == 1)
        result = "..." + "".join(once)
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    found = []
    for term, count in zip([*terms, result], [*counts, max(counts)], strict=True):
        head, dots, tail = term.partition("...")
        found.append([*head, *map(str, range(count if dots else 0, 0, -1)), *tail])
    return found if all(len({*axes}) == len(axes) for axes in found) else None
