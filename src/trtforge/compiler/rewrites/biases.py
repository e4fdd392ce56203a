"""A matmul and its bias as a matmul alone, over an input that is made ready for it.

Normalised values sum to zero, so with one added to each they sum to their count. A bias divided by
that count, and added to every row of the weights, then does its work. Any other input gets columns
of ones, and the weights get the bias as a further row.
"""

from dataclasses import dataclass

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute
from trtforge.compiler.rewrites.convolutions import ALIGNMENT
from trtforge.core.tensors import Array

MOVES = ("Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@dataclass
class Projection:
    """The matmul and the bias that make attention's query, its key or its value."""

    matmul: Node
    source: Value
    """Its input, with the batch and the tokens as axes of their own."""
    result: Value
    weight: Array
    bias: Array
    heads: tuple[int, int] = 0, 0
    """How many there are, and their size."""
    tokens_first: bool = False
    """Whether the batch is the second axis of its input."""


class Inputs:
    """Makes each input of a projection ready for its bias, once for all that read it."""

    def __init__(self, op: ObservedEditor) -> None:
        self.op, self.made = op, dict[Value, Value]()

    def without_bias(self, each: Projection) -> tuple[Value, Array, bool]:
        """Return an input and weights whose matmul is the projection, and `tokens_first`."""
        op, x = self.op, each.source
        norm, moves = _normalisation(op, x)
        if norm:
            gain, shift = _affine(op, norm)
            scaled, bias = gain[:, None] * each.weight, shift @ each.weight + each.bias
            transpose = bool(moves) and not each.tokens_first
            self.made[x] = self.made.get(x) or _around_one(op, norm, moves, transpose)
            folded = scaled - scaled.mean(axis=0) + bias / len(gain)
            return self.made[x], folded, transpose or each.tokens_first
        if not each.bias.any():
            return x, each.weight, each.tokens_first
        self.made[x] = self.made.get(x) or op.Pad(x, [0, 0, 0, 0, 0, ALIGNMENT], 1.0)
        wider = np.pad(np.vstack([each.weight, each.bias]), [(0, ALIGNMENT - 1), (0, 0)])
        return self.made[x], wider, each.tokens_first


def _normalisation(op: ObservedEditor, x: Value) -> tuple[Node | None, list[Node]]:
    """Return the LayerNorm whose rows these are, and the nodes that then put them in windows."""
    moves, sources, left = set[Node](), set[Value](), [x]
    while left:
        node = op.source(value := left.pop(), *MOVES, "Concat", "Identity", "Pad")
        if node and _keeps_rows(op, node):
            moves.add(node)
            left += node.inputs if node.op_type == "Concat" else node.inputs[:1]
        else:
            sources.add(value)
    norm = op.source(sources.pop(), "LayerNormalization")
    if sources or not norm or not op.by_row(norm):
        return None, []
    if any(op.weight_shape(each) != op.shapes[x][-1:] for each in norm.inputs[1:]):
        return None, []
    return norm, [node for node in op.graph if node in moves] if moves else []


def _keeps_rows(op: ObservedEditor, node: Node) -> bool:
    before, after = op.shapes.get(node.inputs[0], ()), op.shapes[node.outputs[0]]
    if node.op_type == "Pad":
        return (pads := op.weight(node.inputs[1])) is not None and not pads.any()
    if node.op_type == "Transpose":
        return attribute(node, "perm", [0])[-1] == len(before) - 1
    if node.op_type == "Gather" and attribute(node, "axis", 0) in (-1, len(before) - 1):
        return False
    return len(node.outputs) == 1 and before[-1:] == after[-1:]


def _affine(op: Editor, norm: Node) -> tuple[Array, Array]:
    gain, *shift = (np.asarray(op.weight(each)) for each in norm.inputs[1:])
    return gain, shift[0] if shift else np.zeros_like(gain)


def _around_one(op: Editor, norm: Node, moves: list[Node], transpose: bool) -> Value:
    """Stage the normalised values plus one. Other readers, such as a residual, get what they got.

    Moves go first, with the Transpose to tokens first that the attention kernel wants. Before a
    LayerNorm they are part of its kernel, and after it they cut that kernel in two.
    """
    gain, shift = _affine(op, norm)
    moved: dict[Value, Value] = {norm.outputs[0]: (x := norm.inputs[0])}
    for node in moves:
        x = moved[node.outputs[0]] = op.like(node, *(moved.get(each, each) for each in node.inputs))
    x = op.Transpose(x, perm=[1, 0, 2]) if transpose else x
    unit = op.like(norm, x, np.ones_like(gain), np.ones_like(gain), axis=-1)
    if not moves:
        op.replace(norm, op.Add(op.Mul(unit, gain), shift - gain))
    return unit
