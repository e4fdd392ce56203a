"""A matrix product with few results and long sums, which keeps few of a GPU's cores busy."""

import math

from trtforge.rewrites.draft import Draft, ints

PARTS = 4
LONG_SUM = 1024
FEW_RESULTS = 2**18  # 64 tiles of 64 x 64, each of which one core computes.


def split_long_sums(draft: Draft) -> None:
    """Each part of the sum becomes a product of its own, and they run side by side."""
    for node in draft.nodes("MatMul"):
        x, shape = node.input[0], draft.weight_shape(node.input[1])
        if len(shape) != 2 or shape[0] < LONG_SUM or shape[0] % (8 * PARTS):
            continue
        results = math.prod(draft.shapes[node.output[0]]) * draft.growth
        if results > FEW_RESULTS or (weight := draft.constant(node.input[1])) is None:
            continue
        length, columns = shape[0] // PARTS, shape[1]
        parts = draft.add("Reshape", x, ints(-1, PARTS, length))
        parts = draft.add("Transpose", parts, perm=[1, 0, 2])
        parts = draft.add("MatMul", parts, weight.reshape(PARTS, length, columns), name=node.name)
        total = draft.add("ReduceSum", parts, ints(0))
        sizes = draft.add("Concat", draft.add("Shape", x, end=-1), ints(columns), axis=0)
        draft.add("Reshape", total, sizes)
        draft.replace(node)
