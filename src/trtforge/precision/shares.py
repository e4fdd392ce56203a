"""What share of a graph's multiply-adds and weights is in each type."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from onnx import ModelProto, NodeProto

from trtforge.graph import edit
from trtforge.graph.observe import shapes_of
from trtforge.graph.walk import activations, attribute, graphs, nodes
from trtforge.precision.emulate import TENSOR_CORE_OPS
from trtforge.precision.quantizers import TYPE_NAMES
from trtforge.precision.records import Shares
from trtforge.tensors import Arrays, Shape

RECURRENT = {"GRU", "LSTM", "RNN"}
MULTIPLIERS = {*TENSOR_CORE_OPS, *RECURRENT, "Attention"}
LAYOUT_OPS = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def count_multiply_adds(
    model: ModelProto, feed: Arrays, libraries: Sequence[str] = ()
) -> dict[str, int]:
    """Per node, from the shapes that one run gives. Nodes inside If and Loop are not counted."""
    counted = [node for node in model.graph.node if node.op_type in MULTIPLIERS]
    names = {name for node in counted for name in (*node.input[:3], node.output[0]) if name}
    if not names:
        return {}
    shapes = shapes_of(model, names, feed, libraries)
    return {node.name: _multiply_adds(node, shapes) for node in counted}


def measure_shares(model: ModelProto, costs: Mapping[str, int], tf32: bool = False) -> Shares:
    """A product counts as 8-bit only where both of its operands are."""
    types = edit.element_types(model)
    made_by = {name: node for node in nodes(model.graph) for name in node.output}
    sizes = {t.name: math.prod(t.dims) for graph in graphs(model.graph) for t in graph.initializer}
    moving = activations(model.graph)

    def type_of(name: str) -> str:
        return TYPE_NAMES.get(types.get(name, 0), "other")

    def stored_as(name: str) -> str:
        node = made_by.get(name)
        if node and node.op_type == "DequantizeLinear":
            return type_of(node.input[0])
        return stored_as(node.input[0]) if node and node.op_type in LAYOUT_OPS else type_of(name)

    def weight_behind(name: str) -> str | None:
        node = made_by.get(name)
        if node and node.op_type in {*LAYOUT_OPS, "Cast", "DequantizeLinear", "QuantizeLinear"}:
            return weight_behind(node.input[0])
        return name if name in sizes else None

    work: Counter[str] = Counter()
    products = {}
    weights: dict[tuple[str, str], int] = {}
    for node in nodes(model.graph):
        operands = []
        if node.op_type in MULTIPLIERS:
            operands = node.input[: 3 if node.op_type in RECURRENT else 2]
            kinds = {stored_as(name) for name in operands}
            kind = kinds.pop() if len(kinds) == 1 else type_of(node.input[0])
            products[node.name] = "tf32" if tf32 and kind == "fp32" else kind
            work[products[node.name]] += costs.get(node.name, 0)
        elif node.op_type == "Gather" and node.input[1] in moving:
            operands = node.input[:1]
        for name in operands:
            if (weight := weight_behind(name)) and stored_as(name) != "other":
                weights[weight, stored_as(name)] = sizes[weight]
    held: Counter[str] = Counter()
    for (_, kind), size in weights.items():
        held[kind] += size
    results = Counter(
        stored_as(node.output[0]) for node in nodes(model.graph) if node.op_type != "Cast"
    )
    return Shares(
        multiply_adds=_fractions(work),
        weights=_fractions(held),
        products=products,
        nodes=dict(results),
    )


def _fractions(counts: Counter[str]) -> dict[str, float]:
    return {kind: count / counts.total() for kind, count in counts.most_common() if count}


def _multiply_adds(node: NodeProto, shapes: Mapping[str, Shape]) -> int:
    first, *rest = (shapes[name] for name in node.input[:3] if name)
    results = math.prod(shapes.get(node.output[0], ()))
    match node.op_type:
        case "Conv":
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
