"""An Attention node as the products and softmax around which TensorRT copies least.

It lets grouped heads share their keys and values only if nothing but a turn lies between those
and the products. After the node itself it copies every head.
"""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.attention import Product, same_heads
from trtforge.compiler.rewrites.draft import Draft, ints


def spell_attention(draft: Draft) -> None:
    """Scale the query alone, and turn the key with one Transpose."""
    for site in fused_products(draft):
        query, key, value = site.operands
        if same_heads([draft.shapes[name] for name in site.operands]):
            query = draft.add("Mul", query, np.array(site.scale, "f"))
            scores = draft.add("MatMul", query, draft.add("Transpose", key, perm=[0, 1, 3, 2]))
            attend(draft, site.last, scores, value)
            draft.replace(site.last)


def fused_products(draft: Draft) -> Iterator[Product]:
    """The Attention nodes that have no more than a scale and a mask to add."""
    for node in draft.nodes("Attention"):
        only_scale = [item.name for item in node.attribute] in ([], ["scale"])
        floats = all(draft.is_float(name) for name in node.input if name)
        if len(node.input) <= 4 and len(node.output) == 1 and only_scale and floats:
            scale = attribute(node, "scale", draft.shapes[node.input[0]][-1] ** -0.5)
            yield Product(node, node, tuple(node.input[:3]), scale)


def attend(draft: Draft, node: NodeProto, scores: str, value: str) -> None:
    """Where a mask hides a whole row with minus infinity, Softmax gives NaN and Attention zeros."""
    mask, hidden, zero = "".join(node.input[3:]), None, np.zeros((), "f")
    if mask and draft.lowest_fill(mask) == -np.inf:
        hidden = draft.add("Equal", draft.add("ReduceMax", mask, ints(-1)), np.array(-np.inf, "f"))
        mask = draft.add("Where", hidden, zero, mask)
    scores = draft.add("Add", scores, mask) if mask else scores
    heads = draft.add("MatMul", draft.add("Softmax", scores, axis=-1), value, name=node.name)
    if hidden:
        draft.add("Where", hidden, zero, heads)
