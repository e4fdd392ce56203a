"""Heads that share their keys, as Attention's own grouped heads.

A loop's step stacks such heads as if they were further tokens, which any precision can run. With
one token to a head, TensorRT has a quicker kernel, and needs no copy after it.
"""

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute, padded
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.heads import fused_sites


@rewrite("groups", order=100, size_sensitive=True)
def unstack_heads(op: ObservedEditor) -> None:
    """Replace all from the queries before they are stacked to the result after it is split."""
    for site in fused_sites(op):
        node, (query, key, value, mask) = site.last, padded(site.last.inputs, 4)
        floor = op.source(mask, "Max")
        copies = op.source(floor.inputs[0] if floor else mask, "Concat")
        if not (copies and attribute(copies, "axis") in (2, -2) and len({*copies.inputs}) == 1):
            continue
        (batch, shared, rows, _), group = op.shapes[query], len(copies.inputs)
        heads, tokens = shared * group, rows // group
        unstacked = _before_stacking(op, query, (batch, heads, tokens))
        if unstacked and (last := _unstacking(op, node, (batch, tokens, heads))):
            own = op.like(floor, copies.inputs[0], *floor.inputs[1:]) if floor else copies.inputs[0]
            grouped = op.like(node, unstacked, key, value, own)
            op.replace(last, op.Transpose(grouped, perm=[0, 2, 1, 3]))


def _before_stacking(op: ObservedEditor, query: Value, sizes: tuple[int, int, int]) -> Value:
    """Return the queries with these leading sizes, if only Reshapes lie after them."""
    if op.shapes[query][:3] == sizes:
        return query
    stacking = op.source(query, "Reshape")
    return _before_stacking(op, stacking.inputs[0], sizes) if stacking else None


def _unstacking(op: ObservedEditor, node: Node, sizes: tuple[int, int, int]) -> Node | None:
    """Return the Reshape that gives each token its heads again, if only moves lie before it."""
    wanted, reader = (*sizes, op.shapes[node.outputs[0]][-1]), op.only_reader(node.outputs[0])
    while reader and reader.op_type in ("Reshape", "Transpose"):
        if reader.op_type == "Reshape" and op.shapes[reader.outputs[0]] == wanted:
            return reader
        reader = op.only_reader(reader.outputs[0])
    return None
