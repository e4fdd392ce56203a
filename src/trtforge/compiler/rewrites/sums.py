"""A matmul with few results and long sums keeps few of a GPU's cores busy.

Each part of such a sum becomes a matmul of its own, and the parts run side by side.
"""

import math

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import Node
from trtforge.compiler.precision.long_sums import multiply_in_parts
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.convolutions import ALIGNMENT, plain_convolutions

LONG_SUM = 1536
FEW_RESULTS = 2**18  # 64 tiles of 64 x 64, each of which one core computes.
CHANNELS_IN_A_PART = 64
MOST_PARTS = 8


@rewrite("split", order=200)
def split_long_sums(op: ObservedEditor) -> None:
    """Cut a long sum with few results into parts that run side by side."""
    _halve_matmuls(op)
    _group_convolutions(op)


def _halve_matmuls(op: ObservedEditor) -> None:
    for node in op.nodes("MatMul"):
        shape = op.weight_shape(node.inputs[1])
        if len(shape) == 2 and not shape[0] % (2 * ALIGNMENT) and _pays(op, node, shape[0]):
            op.replace(node, multiply_in_parts(op, node, np.asarray(op.weight(node.inputs[1])), 2))


def _group_convolutions(op: ObservedEditor) -> None:
    for node, weight in plain_convolutions(op):
        filters, channels, *kernel = weight.shape
        parts = min(channels // CHANNELS_IN_A_PART, MOST_PARTS)
        if kernel == [1, 1] or parts < 2 or channels % (parts * ALIGNMENT):
            continue
        if not _pays(op, node, weight[0].size):
            continue
        stacked = np.concatenate(np.split(weight, parts, axis=1))
        wide = op.like(node, node.inputs[0], stacked, group=parts)
        terms = [op.Slice(wide, [n * filters], [(n + 1) * filters], [1]) for n in range(parts)]
        terms += [op.Reshape(bias, [-1, 1, 1]) for bias in node.inputs[2:] if bias]
        op.replace(node, op.plus(*terms))


def _pays(op: ObservedEditor, node: Node, terms: int) -> bool:
    results = math.prod(op.shapes[node.outputs[0]]) * op.growth
    return terms >= LONG_SUM and results <= FEW_RESULTS and op.wants(node)
