"""Scatters that reduce, as a reduction over the updates that aim at each position.

That compares every update with every position, so a large one is left for the host.
"""

import math

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.values import FLOAT, INT64, Value, sizes

MOST_PAIRS = 2**24
# The operator that joins two values, the one that joins many, and the value that changes neither.
REDUCTIONS = {
    "add": ("Add", "ReduceSum", 0.0),
    "mul": ("Mul", "ReduceProd", 1.0),
    "max": ("Max", "ReduceMax", -np.inf),
    "min": ("Min", "ReduceMin", np.inf),
}


def _is_small(positions: int | None, *shapes: list[int | None]) -> bool:
    """A size that varies is taken for the batch, and only the first may."""
    known = [size or 1 for shape in shapes for size in shape]
    varies = any(None in shape[1:] for shape in shapes)
    return bool(positions and not varies and positions * math.prod(known) <= MOST_PAIRS)


def _reduced(op: Editor, data: Value, hits: Value, updates: Value, axis: int) -> Value:
    join, reduce, neutral = REDUCTIONS[op.attribute("reduction")]
    total = op.make(reduce, op.Where(hits, updates, neutral), [axis], keepdims=0)
    return op.make(join, data, op.Reshape(total, op.Shape(data)))


@expands("ScatterElements")
def scatter_elements(op: Editor, data: Value, indices: Value, updates: Value) -> Value:
    """Write a reducing scatter along one axis as a reduction."""
    whole, part = sizes(data), sizes(updates) or sizes(indices)
    if op.attribute("reduction") not in REDUCTIONS or data.dtype != FLOAT or not (whole and part):
        return None
    axis = op.attribute("axis", 0) % len(whole)
    others = [(a, b) for n, (a, b) in enumerate(zip(whole, part, strict=True)) if n != axis]
    if not (part[axis] and _is_small(whole[axis], part)) or any(a != b for a, b in others):
        return None
    positions = np.arange(whole[axis] or 0).reshape(-1, *[1] * (len(whole) - axis))
    aims = op.Mod(op.Cast(indices, to=INT64), len(positions))
    hits = op.Equal(op.Unsqueeze(aims, [axis]), positions)
    return _reduced(op, data, hits, op.Unsqueeze(updates, [axis]), axis + 1)


@expands("ScatterND")
def scatter_slices(op: Editor, data: Value, indices: Value, updates: Value) -> Value:
    """Write a reducing scatter over the leading axes, taken as one, as a reduction."""
    whole, aimed, part = sizes(data), sizes(indices), sizes(updates)
    if op.attribute("reduction") not in REDUCTIONS or data.dtype != FLOAT:
        return None
    if not (whole and aimed and aimed[-1] and part) or None in (*whole, *part):
        return None
    leading = np.array(whole[: aimed[-1]])
    if not _is_small(leading.prod(), part):
        return None
    strides = np.cumprod([1, *leading[:0:-1]])[::-1].copy()
    flat = op.ReduceSum(op.Mul(op.Mod(indices, leading), strides), [-1])
    hits = op.Equal(op.Reshape(flat, [-1, 1]), np.arange(leading.prod()).reshape(-1, 1, 1))
    width = np.prod(np.array(whole[aimed[-1] :], np.int64))
    return _reduced(op, data, hits, op.Reshape(updates, [-1, width]), 1)
