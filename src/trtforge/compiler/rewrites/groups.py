"""Heads that share their keys, as Attention's own grouped heads.

A loop's step stacks such heads as if they were further tokens, which any precision can run. With
one token to a head, TensorRT has a quicker kernel, and needs no copy after it.
"""

from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.draft import Draft
from trtforge.compiler.rewrites.heads import fused_products


def unstack_heads(draft: Draft) -> None:
    """From the queries before they are stacked, to the result after it is parted again."""
    for site in fused_products(draft):
        node, (query, key, value) = site.last, site.operands
        floor = draft.source(mask := "".join(node.input[3:]), "Max")
        copies = draft.source(floor.input[0] if floor else mask, "Concat")
        if not (copies and attribute(copies, "axis") in (2, -2) and len({*copies.input}) == 1):
            continue
        (batch, shared, rows, _), group = draft.shapes[query], len(copies.input)
        heads, tokens = shared * group, rows // group
        unstacked = _before_stacking(draft, query, (batch, heads, tokens))
        if unstacked and (last := _parting(draft, node, (batch, tokens, heads))):
            own = draft.like(floor, copies.input[0], *floor.input[1:]) if floor else None
            grouped = draft.like(node, unstacked, key, value, own or copies.input[0])
            draft.add("Transpose", grouped, perm=[0, 2, 1, 3])
            draft.replace(last)


def _before_stacking(draft: Draft, query: str, sizes: tuple[int, int, int]) -> str | None:
    """The queries with these leading sizes, if only Reshapes lie after them."""
    if draft.shapes[query][:3] == sizes:
        return query
    stacking = draft.source(query, "Reshape")
    return _before_stacking(draft, stacking.input[0], sizes) if stacking else None


def _parting(draft: Draft, node: NodeProto, sizes: tuple[int, int, int]) -> NodeProto | None:
    """The Reshape that gives each token its heads again, if only moves lie before it."""
    wanted = (*sizes, draft.shapes[node.output[0]][-1])
    while draft.is_private(node.output[0]):
        (node,) = draft.readers[node.output[0]]
        if node.op_type not in ("Reshape", "Transpose"):
            break
        if node.op_type == "Reshape" and draft.shapes[node.output[0]] == wanted:
            return node
    return None
