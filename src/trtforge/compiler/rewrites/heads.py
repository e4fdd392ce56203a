"""An Attention node as the matmuls and softmax around which TensorRT copies least.

It lets grouped heads share their keys and values only if nothing but a turn lies between those
and the matmuls. After the node itself it copies every head.
"""

from collections.abc import Iterator

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute, padded
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.attention import Site, lowest_fill, same_heads


@rewrite("heads", order=220, size_sensitive=True)
def spell_attention(op: ObservedEditor) -> None:
    """Spell Attention out, with a scale on the query alone and one Transpose of the key."""
    for site in fused_sites(op):
        query, key, value = site.operands
        if same_heads([op.shapes[x] for x in site.operands]) and op.shapes[query][1] > 1:
            scores = op.MatMul(op.Mul(query, site.scale), op.Transpose(key, perm=[0, 1, 3, 2]))
            op.replace(site.last, attend(op, site.last, scores, value))


def fused_sites(op: ObservedEditor) -> Iterator[Site]:
    """Yield the Attention nodes that have no more than a scale and a mask to add."""
    for node in op.nodes("Attention"):
        only_scale = {*node.attributes} <= {"scale"}
        floats = all(op.is_float(x) for x in node.inputs if x)
        if len(node.inputs) <= 4 and len(node.outputs) == 1 and only_scale and floats:
            scale = attribute(node, "scale", op.shapes[node.inputs[0]][-1] ** -0.5)
            yield Site(node, node, tuple(node.inputs[:3]), scale)


def attend(op: ObservedEditor, node: Node, scores: Value, value: Value) -> Value:
    """Stage what an Attention node does with its scores: the mask, the softmax and the matmul.

    Where a mask hides a whole row with minus infinity, Softmax gives NaN and Attention zeros.
    """
    mask, hidden = padded(node.inputs, 4)[3], None
    if mask and lowest_fill(op, mask) == -np.inf:
        hidden = op.Equal(op.ReduceMax(mask, [-1]), -np.inf)
        mask = op.Where(hidden, 0.0, mask)
    heads = op.MatMul(op.Softmax(op.plus(scores, mask), axis=-1), value, name=node.name)
    return op.Where(hidden, 0.0, heads) if hidden else heads
