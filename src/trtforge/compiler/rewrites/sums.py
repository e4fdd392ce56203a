"""A product with few results and long sums keeps few of a GPU's cores busy.

Each part of such a sum becomes a product of its own, and the parts run side by side.
"""

import math

import numpy as np
from onnx import NodeProto

from trtforge.compiler.rewrites.convolutions import LANES, plain_convolutions
from trtforge.compiler.rewrites.draft import Draft, ints, multiply_in_parts

LONG_SUM = 1536
FEW_RESULTS = 2**18  # 64 tiles of 64 x 64, each of which one core computes.
CHANNELS_IN_A_PART = 64
MOST_PARTS = 8


def split_long_sums(draft: Draft) -> None:
    """Cut a long sum with few results into parts that run side by side."""
    _halve_products(draft)
    _group_convolutions(draft)


def _halve_products(draft: Draft) -> None:
    for node in draft.nodes("MatMul"):
        shape = draft.weight_shape(node.input[1])
        if len(shape) == 2 and not shape[0] % (2 * LANES) and _pays(draft, node, shape[0]):
            multiply_in_parts(draft, node, np.asarray(draft.constant(node.input[1])), 2)
            draft.replace(node)


def _group_convolutions(draft: Draft) -> None:
    for node, weight in plain_convolutions(draft):
        filters, channels, *kernel = weight.shape
        parts = min(channels // CHANNELS_IN_A_PART, MOST_PARTS)
        if kernel == [1, 1] or parts < 2 or channels % (parts * LANES):
            continue
        if not _pays(draft, node, weight[0].size):
            continue
        stacked = np.concatenate(np.split(weight, parts, axis=1))
        wide = draft.like(node, node.input[0], stacked, group=parts)
        total, *terms = (
            draft.add("Slice", wide, ints(start), ints(start + filters), ints(1))
            for start in range(0, len(stacked), filters)
        )
        terms += [draft.add("Reshape", bias, ints(-1, 1, 1)) for bias in node.input[2:] if bias]
        for term in terms:
            total = draft.add("Add", total, term)
        draft.replace(node)


def _pays(draft: Draft, node: NodeProto, terms: int) -> bool:
    return (
        terms >= LONG_SUM
        and math.prod(draft.shapes[node.output[0]]) * draft.growth <= FEW_RESULTS
        and draft.wants(node)
    )
