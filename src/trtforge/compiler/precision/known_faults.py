"""Patterns that TensorRT-RTX 1.6 gets wrong at 16 bits, and spellings that it gets right.

Each finder gives the nodes to respell in a lowered graph. No spelling changes what is computed.
"""

import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence, Set

from onnx import ModelProto, NodeProto, ValueInfoProto

from trtforge.compiler.graph import edit, spellings
from trtforge.compiler.graph.expansions.registry import Expansion
from trtforge.compiler.graph.walk import activations, attribute, downstream, producers
from trtforge.compiler.graph.widen import HALVES

ELEMENTWISE = {
    "Add", "Cast", "Clip", "Div", "Erf", "Gelu", "Identity", "Mul", "Relu", "Sigmoid", "Sub",
    "Tanh",
}  # fmt: skip
# TensorRT-RTX may keep the rows of a tensor in another order through all of these.
ROW_WISE = {
    *ELEMENTWISE, "Gemm", "LayerNormalization", "MatMul", "Pow", "RMSNormalization", "ReduceMean",
    "Reshape", "Sqrt", "Transpose",
}  # fmt: skip
MOVES = {"Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
# TensorRT-RTX may write each of these with a multiplication of its input.
PRODUCTS = {
    "Div", "HardSwish", "LpNormalization", "Mul", "PRelu", "RMSNormalization", "ReduceSumSquare",
}  # fmt: skip
ON_A_MASK = {*ELEMENTWISE, "And", "Equal", "Expand", "Not", "Reshape", "Unsqueeze", "Where"}


def transposed_matmuls_after_attention(model: ModelProto) -> Iterator[NodeProto]:
    """Yield each matmul whose result is turned channels first, somewhere after heads are merged.

    TensorRT-RTX keeps the merged rows in (token, sample) order. It fuses such a matmul with its
    Transpose, and that kernel reads them in (sample, token) order. SegFormer has several.
    """
    graph, made_by = model.graph, producers(model.graph)
    weights = {tensor.name for tensor in graph.initializer if tensor.data_type in HALVES}
    merges = (
        node.output[0]
        for node in graph.node
        if node.op_type == "Transpose" and attribute(node, "perm") == [0, 2, 1, 3]
    )
    reordered = downstream(graph, merges, {node.op_type for node in graph.node} - ROW_WISE)
    for turn in graph.node:
        if turn.op_type == "Transpose" and attribute(turn, "perm") in ([0, 2, 1], [0, 3, 1, 2]):
            for node in _makers(turn.input[0], made_by, {*ELEMENTWISE, "Reshape"}, weights):
                is_linear = node.op_type == "MatMul" and node.input[1] in weights
                if is_linear and node.input[0] in reordered:
                    yield node


def tiled_attention_masks(model: ModelProto) -> Iterator[NodeProto]:
    """Yield each Tile that makes a mask. TensorRT-RTX drops it, and reads past the mask's end."""
    made_by = producers(model.graph)
    for reader in model.graph.node:
        masks = {"Softmax": reader.input[:1], "Attention": reader.input[3:4]}
        for name in masks.get(reader.op_type, ()):
            yield from (n for n in _makers(name, made_by, ON_A_MASK) if n.op_type == "Tile")


def broadcast_convolutions(model: ModelProto) -> Iterator[NodeProto]:
    """Yield each operator that spreads a convolution of one filter over a constant's channels."""
    graph, made_by = model.graph, producers(model.graph)
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    narrow = {
        node.output[0]
        for node in graph.node
        if node.op_type == "Conv" and shapes.get(node.input[1], [0])[0] == 1
    }
    if not narrow:
        return
    moving, known = activations(graph), edit.inferred(model)
    for node in (node for node in graph.node if node.op_type in ("Add", "Div", "Mul", "Sub")):
        for result, constant in (node.input, node.input[::-1]):
            makers = _makers(result, made_by, ELEMENTWISE, shapes)
            if constant in moving or narrow.isdisjoint(maker.output[0] for maker in makers):
                continue
            before, after = (_channels(known.get(name)) for name in (result, node.output[0]))
            if before == 1 != after:
                yield node


def biases_of_gates(model: ModelProto) -> Iterator[NodeProto]:
    """Yield the node that adds a matmul's bias, where a GELU or ReLU of the sum is multiplied.

    TensorRT-RTX takes that for a gated linear unit, and its kernel leaves the bias out. Stable
    Diffusion has one in each feed-forward layer.
    """
    graph, made_by = model.graph, producers(model.graph)
    scalars = {tensor.name for tensor in graph.initializer if math.prod(tensor.dims) == 1}
    weights = {tensor.name for tensor in graph.initializer if tensor.data_type in HALVES}
    for product in (n for n in graph.node if n.op_type in PRODUCTS):
        if product.op_type in ("Div", "Mul") and not scalars.isdisjoint(product.input):
            continue
        for gate in filter(None, (_activated(name, made_by, scalars) for name in product.input)):
            for node in _makers(gate, made_by, {"Mul", *MOVES}, scalars):
                if _adds_a_matmuls_bias(node, made_by, weights):
                    yield node


def joins_after_oblong_kernels(model: ModelProto) -> Iterator[NodeProto]:
    """Yield each operator that joins another tensor to what a depthwise convolution gave.

    If its kernel is not square and a size is dynamic, TensorRT-RTX has no kernel for the two
    fused, and the engine does not load. PP-OCRv6's recogniser has one.
    """
    graph, made_by = model.graph, producers(model.graph)
    shapes = {t.name: t.dims for t in graph.initializer if t.data_type in HALVES}
    oblong = {
        node.name
        for node in graph.node
        if node.op_type == "Conv" and attribute(node, "group", 1) > 1
        if (dims := shapes.get(node.input[1])) and (len(dims) == 3 or dims[2] != dims[3])
    }
    moving = activations(graph) if oblong else set()
    for node in graph.node:
        if node.op_type in ("Add", "Div", "Mul", "Sub") and moving.issuperset(node.input):
            left, right = (
                oblong.intersection(each.name for each in _makers(name, made_by, ELEMENTWISE))
                for name in node.input
            )
            if left != right:
                yield node


Finder = Callable[[ModelProto], Iterator[NodeProto]]
KNOWN_FAULTS: dict[Finder, Sequence[Expansion]] = {
    transposed_matmuls_after_attention: [spellings.matmul_transposed],
    tiled_attention_masks: [spellings.tile_as_concat, spellings.tile_as_gathers],
    broadcast_convolutions: [spellings.operands_expanded],
    biases_of_gates: [spellings.arithmetic_in_fp32],
    joins_after_oblong_kernels: [spellings.arithmetic_in_fp32],
}


def without_known_faults(model: ModelProto) -> tuple[ModelProto, list[str]]:
    """Respell those patterns in a lowered graph. Return it, and the nodes that were respelled."""
    found = {node.name: ways for finder, ways in KNOWN_FAULTS.items() for node in finder(model)}
    new = spellings.respelled(model, found) if found else None
    return (new, list(found)) if new else (model, [])


def _makers(
    name: str,
    made_by: Mapping[str, NodeProto],
    through: Collection[str],
    weights: Container[str] | None = None,
) -> Iterator[NodeProto]:
    """The nodes that a tensor comes from, looking through some operators.

    With `weights`, it looks only through nodes that read one tensor and otherwise weights.
    """
    seen, pending = set[str](), [name]
    while pending:
        if (name := pending.pop()) in seen or not (node := made_by.get(name)):
            continue
        seen.add(name)
        yield node
        data = node.input[:1] if node.op_type in MOVES else node.input
        inputs = [each for each in data if weights is None or each not in weights]
        if node.op_type in through and (weights is None or len(inputs) == 1):
            pending += inputs


def _adds_a_matmuls_bias(
    node: NodeProto, made_by: Mapping[str, NodeProto], weights: Set[str]
) -> bool:
    """The matmul may be scaled first, as by a batch norm, since TensorRT folds that into it."""
    if node.op_type == "Gemm":
        return not weights.isdisjoint(node.input[2:])
    if node.op_type not in ("Add", "Sub") or weights.isdisjoint(node.input):
        return False
    before = _makers(node.output[0], made_by, {"Add", "Mul", "Sub", *MOVES}, weights)
    return any(each.op_type in ("Gemm", "MatMul") for each in before)


def _activated(name: str, made_by: Mapping[str, NodeProto], scalars: Container[str]) -> str | None:
    """The tensor of which this one is a ReLU or a GELU, which may be spelled out, or else None."""
    for node in _makers(name, made_by, {"Mul", *MOVES}, scalars):
        if node.op_type in ("Gelu", "Relu"):
            return node.input[0]
        if node.op_type == "Mul" and not any(each in scalars for each in node.input):
            for factor, x in (node.input, node.input[::-1]):
                curves = _makers(factor, made_by, {"Add", "Mul"}, scalars)
                if any(curve.op_type in ("Erf", "Tanh") for curve in curves):
                    return x
    return None


def _channels(value: ValueInfoProto | None) -> int:
    """The size of a tensor's second axis, or 0 if it is not known."""
    dims = value.type.tensor_type.shape.dim if value else []
    return dims[1].dim_value if len(dims) > 1 else 0
