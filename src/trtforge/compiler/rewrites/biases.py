"""A product and its bias as a product alone, over an input that is made ready for it.

Normalised values sum to zero, so with one added to each they sum to their count. A bias divided by
that count, and added to every row of the weights, then does its work. Any other input gets columns
of ones, and the weights get the bias as a further row.
"""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.convolutions import LANES
from trtforge.compiler.rewrites.draft import Draft, ints
from trtforge.core.tensors import Array

MOVES = ("Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@dataclass
class Projection:
    product: NodeProto
    source: str
    """Its input, with the batch and the tokens as axes of their own."""
    result: str
    weight: Array
    bias: Array
    heads: tuple[int, int] = 0, 0
    """How many there are, and their size."""
    tokens_first: bool = False
    """Whether the batch is the second axis of its input."""


class Inputs:
    """Makes each input of a projection ready for its bias, once for all that read it."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.made = draft, dict[str, str]()

    def without_bias(self, each: Projection) -> tuple[str, Array, bool]:
        """An input and weights whose product is the projection, and whether tokens come first."""
        draft, x = self.draft, each.source
        norm, moves = _normalisation(draft, x)
        if norm:
            gain, shift = _affine(draft, norm)
            scaled, bias = gain[:, None] * each.weight, shift @ each.weight + each.bias
            turn = bool(moves) and not each.tokens_first
            self.made[x] = self.made.get(x) or _around_one(draft, norm, moves, turn)
            folded = scaled - scaled.mean(axis=0) + bias / len(gain)
            return self.made[x], folded, turn or each.tokens_first
        if not each.bias.any():
            return x, each.weight, each.tokens_first
        ones = np.ones((), "f")
        self.made[x] = self.made.get(x) or draft.add("Pad", x, ints(0, 0, 0, 0, 0, LANES), ones)
        wider = np.pad(np.vstack([each.weight, each.bias]), [(0, LANES - 1), (0, 0)])
        return self.made[x], wider, each.tokens_first


def _normalisation(draft: Draft, x: str) -> tuple[NodeProto | None, list[NodeProto]]:
    """The LayerNorm whose rows these are, and the nodes that have since put them in windows."""
    moves, sources, left = dict[str, NodeProto](), set[str](), [x]
    while left:
        node = draft.source(name := left.pop(), *MOVES, "Concat", "Identity", "Pad")
        if node and _keeps_rows(draft, node):
            moves[name] = node
            left += node.input if node.op_type == "Concat" else node.input[:1]
        else:
            sources.add(name)
    norm = draft.source(sources.pop(), "LayerNormalization")
    if sources or not norm or not draft.by_row(norm):
        return None, []
    if any(draft.weight_shape(name) != draft.shapes[x][-1:] for name in norm.input[1:]):
        return None, []
    return norm, [node for node in draft.model.graph.node if node.output[0] in moves]


def _keeps_rows(draft: Draft, node: NodeProto) -> bool:
    before, after = draft.shapes.get(node.input[0], ()), draft.shapes[node.output[0]]
    if node.op_type == "Pad":
        return (pads := draft.constant(node.input[1])) is not None and not pads.any()
    if node.op_type == "Transpose":
        return attribute(node, "perm", [0])[-1] == len(before) - 1
    if node.op_type == "Gather" and attribute(node, "axis", 0) in (-1, len(before) - 1):
        return False
    return len(node.output) == 1 and before[-1:] == after[-1:]


def _affine(draft: Draft, norm: NodeProto) -> tuple[Array, Array]:
    gain, *shift = (np.asarray(draft.constant(name)) for name in norm.input[1:])
    return gain, shift[0] if shift else np.zeros_like(gain)


def _around_one(draft: Draft, norm: NodeProto, moves: list[NodeProto], turn: bool) -> str:
    """The normalised values plus one. Other readers, such as a residual sum, get what they got.

    Moves go first, with the turn to tokens first that the attention kernel wants. Before a
    LayerNorm they are part of its kernel, and after it they cut that kernel in two.
    """
    gain, shift = _affine(draft, norm)
    moved = {norm.output[0]: (x := norm.input[0])}
    for node in moves:
        x = moved[node.output[0]] = draft.like(node, *(moved.get(n, n) for n in node.input))
    x = draft.add("Transpose", x, perm=[1, 0, 2]) if turn else x
    unit = draft.like(norm, x, np.ones_like(gain), np.ones_like(gain), axis=-1)
    if not moves:
        draft.add("Add", draft.add("Mul", unit, gain), shift - gain)
        draft.replace(norm)
    return unit
