"""Self-attention after a LayerNorm, in the form that TensorRT runs with no copies in between.

Its attention kernel reads queries, keys and values where their product left them only if no bias
is added on the way. Normalised values sum to zero, so with one added to each they sum to their
count. A bias divided by that count, and added to every row of the weights, then does its work.
"""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trtforge.graph.walk import attribute
from trtforge.rewrites.draft import Draft, ints
from trtforge.tensors import Array

MOVES = ("Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose")


@dataclass
class Projection:
    norm: NodeProto
    product: NodeProto
    result: str
    weight: Array
    bias: Array


def fold_projections(draft: Draft) -> None:
    """Fold gains and biases into the weights of attention's query, key and value."""
    found = [(node, three) for node in draft.nodes("Attention") if (three := _match(draft, node))]
    names = {n for node, three in found for n in (*node.input, *(p.result for p in three)) if n}
    values = draft.values(names) if names else {}
    units: dict[str, str] = {}
    for node, projections in found:
        heads = [values[name] for name in node.input[:3]]
        columns = [_columns(values[p.result], h) for p, h in zip(projections, heads, strict=True)]
        mask = [name for name in node.input[3:] if name]
        if None in columns or any(values[name].dtype == bool for name in mask):
            continue
        norm = projections[0].norm
        if norm.output[0] not in units:
            units[norm.output[0]] = _around_one(draft, norm)
        scales = attribute(node, "scale", heads[0].shape[-1] ** -0.5), 1, 1
        operands = []
        for role, each, own, scale, head in zip(
            "qkv", projections, columns, scales, heads, strict=True
        ):
            weight = (_folded(draft, each)[:, own] * scale).astype("f")
            x = draft.add(
                "MatMul", units[norm.output[0]], weight, name=f"{each.product.name}/{role}"
            )
            x = draft.add("Reshape", x, ints(0, 0, head.shape[1], head.shape[3]))
            operands.append(draft.add("Transpose", x, perm=[0, 2, 1, 3]))
        _attend(draft, node, *operands, *mask)
        draft.replace(node)


def _attend(
    draft: Draft, node: NodeProto, query: str, key: str, value: str, mask: str | None = None
) -> None:
    """Where a mask hides a whole row with minus infinity, Softmax gives NaN and Attention zeros."""
    scores = draft.add("MatMul", query, draft.add("Transpose", key, perm=[0, 1, 3, 2]))
    hidden, zero = None, np.zeros((), "f")
    if mask and draft.lowest_fill(mask) == -np.inf:
        hidden = draft.add("Equal", draft.add("ReduceMax", mask, ints(-1)), np.array(-np.inf, "f"))
        mask = draft.add("Where", hidden, zero, mask)
    scores = draft.add("Add", scores, mask) if mask else scores
    heads = draft.add("MatMul", draft.add("Softmax", scores, axis=-1), value, name=node.name)
    if hidden:
        draft.add("Where", hidden, zero, heads)


def _match(draft: Draft, node: NodeProto) -> list[Projection]:
    """The three projections of a plain Attention node, if one LayerNorm feeds them all."""
    if len(node.input) > 4 or len(node.output) > 1 or {a.name for a in node.attribute} - {"scale"}:
        return []
    found = list(filter(None, (_projection(draft, name) for name in node.input[:3])))
    return found if len(found) == 3 and len({p.norm.output[0] for p in found}) == 1 else []


def _projection(draft: Draft, name: str) -> Projection | None:
    while move := draft.source(name, *MOVES):
        name = move.input[0]
    choices: list[tuple[str, Array | None]] = [(name, np.zeros(1))]
    if add := draft.source(name, "Add"):
        choices = [(add.input[i], draft.constant(add.input[1 - i])) for i in (0, 1)]
    for raw, bias in choices:
        if not (product := draft.source(raw, "MatMul")) or bias is None or bias.ndim > 1:
            continue
        norm = draft.source(product.input[0], "LayerNormalization")
        weight = draft.constant(product.input[1])
        if not norm or weight is None or weight.ndim != 2 or len(norm.output) > 1:
            continue
        fixed = all(draft.weight_shape(each) == weight.shape[:1] for each in norm.input[1:])
        if fixed and attribute(norm, "axis", -1) in (-1, 2):
            return Projection(norm, product, name, weight, bias)
    return None


def _columns(result: Array, heads: Array) -> slice | None:
    """The run of a projection's columns that these heads are, found by their values."""
    if result.ndim != 3 or heads.ndim != 4:
        return None
    joined = heads.transpose(0, 2, 1, 3).reshape(len(heads), heads.shape[2], -1)
    width = joined.shape[-1]
    runs = (slice(start, start + width) for start in range(0, result.shape[-1], width))
    return next((run for run in runs if np.array_equal(result[..., run], joined)), None)


def _affine(draft: Draft, norm: NodeProto) -> tuple[Array, Array]:
    gain, *shift = (np.asarray(draft.constant(name)) for name in norm.input[1:])
    return gain, shift[0] if shift else np.zeros_like(gain)


def _around_one(draft: Draft, norm: NodeProto) -> str:
    """The normalised values plus one. Other readers, such as a residual sum, get what they got."""
    gain, shift = _affine(draft, norm)
    ones, epsilon = np.ones_like(gain), attribute(norm, "epsilon", 1e-5)
    unit = draft.add(
        "LayerNormalization", norm.input[0], ones, ones, name=norm.name, epsilon=epsilon
    )
    draft.add("Add", draft.add("Mul", unit, gain), shift - gain)
    draft.replace(norm)
    return unit


def _folded(draft: Draft, projection: Projection) -> Array:
    gain, shift = _affine(draft, projection.norm)
    weight = projection.weight.astype("d")
    scaled, bias = gain[:, None] * weight, shift @ weight + projection.bias
    return scaled - scaled.mean(axis=0) + bias / len(gain)
