"""What share of a graph's multiply-adds and weights is in each type."""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS, RECURRENT
from trtforge.compiler.graph.walk import activations, graphs, nodes
from trtforge.compiler.precision.quantizers import TYPE_NAMES
from trtforge.core.records.lowered import Shares

BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "fp8": 1, "int4": 0.5, "fp4": 0.5}
LAYOUT_OPS = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def measure_shares(
    model: ModelProto, costs: Mapping[str, int], batch: int, tf32: bool, on_host: Collection[str]
) -> Shares:
    """Measure what share of a graph's multiply-adds and weights is in each type.

    `costs` are those of one batch. A matmul is 8-bit only where both of its operands are.
    """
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
    matmuls = {}
    weights: dict[tuple[str, str], int] = {}
    multiplied: dict[str, float] = {}
    for node in nodes(model.graph):
        operands = []
        if node.op_type in MULTIPLIERS:
            operands = node.input[: 3 if node.op_type in RECURRENT else 2]
            kinds = {stored_as(name) for name in operands}
            kind = kinds.pop() if len(kinds) == 1 else type_of(node.input[0])
            kind = "tf32" if tf32 and kind == "fp32" else kind
            matmuls[node.name] = "host" if node.name in on_host else kind
            work[matmuls[node.name]] += costs.get(node.name, 0)
        elif node.name in on_host:
            work["host"] += costs.get(node.name, 0)
        elif node.op_type == "Mul" and node.name in costs:  # A matmul that was written out.
            operands, matmuls[node.name] = node.input[:], type_of(node.output[0])
            work[matmuls[node.name]] += costs[node.name]
        elif node.op_type == "Gather" and node.input[1] in moving:
            operands = node.input[:1]
        for name in operands:
            if (weight := weight_behind(name)) and stored_as(name) != "other":
                weights[weight, stored_as(name)] = sizes[weight]
                if node.op_type in MULTIPLIERS:
                    multiplied[weight] = sizes[weight] * BYTES[stored_as(name)]
    held: Counter[str] = Counter()
    for (_, kind), size in weights.items():
        held[kind] += size
    results = Counter(
        stored_as(node.output[0]) for node in nodes(model.graph) if node.op_type != "Cast"
    )
    return Shares(
        multiply_adds=_fractions(work),
        weights=_fractions(held),
        products=matmuls,
        nodes=dict(results),
        work=work.total() / batch,
        product_bytes=sum(multiplied.values()),
    )


def _fractions(counts: Counter[str]) -> dict[str, float]:
    return {kind: count / counts.total() for kind, count in counts.most_common() if count}
