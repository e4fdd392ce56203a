"""Convolutions with few channels or filters on a large image, as wide ones over groups of pixels.

TensorRT's best kernels take 64 of either at once, and spend as long on fewer.
"""

import math

import numpy as np

from trtforge.compiler.graph.observed_editor import ELEMENTWISE, ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.activations import activation_after
from trtforge.compiler.rewrites.convolutions import (
    ALIGNMENT,
    has_fixed_bias,
    has_stride_1,
    over_blocks,
    plain_convolutions,
    whole_bias,
)
from trtforge.core.tensors import Array

WIDE, THIN = 64, 32
MANY_PIXELS = 2**15  # In a batch. Fewer leave cores idle once they are grouped.
SHUFFLED_SIDE = 4


@rewrite("blocks", order=125)
def make_blocks(op: ObservedEditor) -> None:
    """Where a convolution of stride 2 reads a thin one, have that make 2 x 2 pixels at once."""
    weights, taken = dict(plain_convolutions(op)), set[Node]()
    for first, weight in weights.items():
        activation = activation_after(op, first)
        second = op.only_reader(activation.result)
        if not (second and second in weights and has_fixed_bias(op, first)) or first in taken:
            continue
        folded = over_blocks(op, second, weights[second])
        is_thin = weight.shape[1] < ALIGNMENT and len(weight) <= THIN
        if folded and folded.side == 2 and is_thin and op.wants(first):
            x = activation.apply(op, _by_blocks(op, first, weight, folded.side))
            operands = x, folded.weight, *second.inputs[2:]
            op.replace(second, op.Conv(*operands, name=second.name, pads=folded.pads))
            taken.add(second)


@rewrite("shuffle", order=164)
def shuffle_few_filters(op: ObservedEditor) -> None:
    """Where a convolution makes a few channels, such as colours, make 4 x 4 pixels at once."""
    for node, weight in plain_convolutions(op):
        sides = op.fixed_sizes(node.outputs[0])[2:] or [0]
        is_whole = all(side and not side % SHUFFLED_SIDE for side in sides)
        is_few = len(weight) * SHUFFLED_SIDE**2 <= WIDE and weight.shape[1] >= THIN
        if not (is_whole and is_few and has_stride_1(node) and min(weight.shape[2:]) > 1):
            continue
        is_large = _pixels(op, node) >= MANY_PIXELS * SHUFFLED_SIDE
        if is_large and has_fixed_bias(op, node) and op.wants(node):
            blocks = _by_blocks(op, node, weight, SHUFFLED_SIDE)
            op.replace(node, op.DepthToSpace(blocks, blocksize=SHUFFLED_SIDE))


def _by_blocks(op: ObservedEditor, node: Node, weight: Array, side: int) -> Value:
    """Stage a convolution whose result is this one's in square blocks, as after SpaceToDepth."""
    down, across = attribute(node, "strides", [1, 1])
    below, right = down * (side - 1), across * (side - 1)
    kernels = np.concatenate(
        [
            np.pad(weight, [(0, 0), (0, 0), (top, below - top), (left, right - left)])
            for top in range(0, below + 1, down)
            for left in range(0, right + 1, across)
        ]
    )
    sizes = {"strides": [side * down, side * across], "kernel_shape": kernels.shape[2:]}
    return op.like(node, node.inputs[0], kernels, np.tile(whole_bias(op, node), side**2), **sizes)


@rewrite("packs", order=168)
def pack_neighbours(op: ObservedEditor) -> None:
    """Run thin convolutions that follow one another on neighbouring pixels, packed as channels."""
    weights = dict(plain_convolutions(op))
    counts = _pack_sizes(op, weights)
    packed: dict[Value, tuple[Value, int]] = {}

    def pack(x: Value, count: int) -> Value:
        twin, own = packed.get(x, (None, 0))
        return twin if own == count else _regrouped(op, x, _packed_sizes(op, x, count))

    for node in op.nodes("Conv", *ELEMENTWISE):
        if count := counts.get(node, 0):
            kernels, reach = _packed_kernels(weights[node], count)
            top = attribute(node, "pads")[0]
            operands = pack(node.inputs[0], count), kernels, np.tile(whole_bias(op, node), count)
            y = op.Conv(*operands, name=node.name, pads=[top, reach] * 2)
        elif node.op_type != "Conv" and (count := _shared_count(op, node, packed)):
            y = op.like(node, *(pack(x, count) if _is_image(op, x) else x for x in node.inputs))
        else:
            continue
        if not (result := node.outputs[0]).is_graph_output():
            packed[result] = y, count
        op.replace(node, _regrouped(op, y, _packed_sizes(op, result, 1)))


def _pack_sizes(op: ObservedEditor, weights: dict[Node, Array]) -> dict[Node, int]:
    """Return how many pixels each convolution packs, which is the same as for the one after it."""
    counts = {}
    for node, weight in weights.items():
        filters, channels, tall, wide = weight.shape
        count, sizes = WIDE // max(filters, channels, THIN // 2), op.fixed_sizes(node.outputs[0])
        keeps_size = attribute(node, "pads") == [tall // 2, wide // 2] * 2 and tall * wide % 2
        is_whole = len(sizes) == 4 and all(sizes[1:]) and count > 1 and not sizes[3] % count
        is_aligned = not (filters % ALIGNMENT or channels % ALIGNMENT)
        fits = is_whole and is_aligned and keeps_size and wide > 1 and has_stride_1(node)
        if fits and has_fixed_bias(op, node) and _pixels(op, node) >= MANY_PIXELS:
            counts[node] = count
    chained: dict[Node, int] = {}
    for node, count in counts.items():
        activation = activation_after(op, node)
        after = [each for each in op.readers(activation.result) if counts.get(each) == count]
        # With ReLU, `pairs` gains as much with fewer products.
        if after and not activation.is_built_in and op.wants(node):
            chained |= dict.fromkeys([node, *after], count)
    return chained


def _packed_kernels(weight: Array, count: int) -> tuple[Array, int]:
    """Return the weights over packs of pixels, and how many packs they reach to each side."""
    filters, channels, tall, wide = weight.shape
    reach = math.ceil(wide // 2 / count)
    span, first = (2 * reach + 1) * count, reach * count - wide // 2
    margins = ((first + n, span - wide - first - n) for n in range(count))
    kernels = np.concatenate([np.pad(weight, [(0, 0)] * 3 + [margin]) for margin in margins])
    by_pack = kernels.reshape(count * filters, channels, tall, -1, count).transpose(0, 4, 1, 2, 3)
    return by_pack.reshape(count * filters, count * channels, tall, -1), reach


def _shared_count(op: ObservedEditor, node: Node, packed: dict[Value, tuple[Value, int]]) -> int:
    """Return the pack size at which an elementwise node can work, or 0 if it has none."""
    images = [x for x in node.inputs if x and op.scalar(x) is None]
    counts = {packed[x][1] for x in images if x in packed}
    sizes = op.fixed_sizes(node.outputs[0])
    is_alike = all(_is_image(op, x) and op.fixed_sizes(x)[1:] == sizes[1:] for x in images)
    return counts.pop() if len(counts) == 1 and is_alike else 0


def _is_image(op: ObservedEditor, x: Value) -> bool:
    return bool(x) and not x.is_initializer() and len(op.shapes[x]) == 4


def _packed_sizes(op: ObservedEditor, x: Value, count: int) -> list[int]:
    """Return the height, the width and the channels of an image in packs of so many pixels."""
    _, channels, height, width = op.shapes[x]
    return [height, width // count, count * channels]


def _regrouped(op: ObservedEditor, x: Value, sizes: list[int]) -> Value:
    """Stage another grouping of an image's pixels. With the channels last, none of them moves."""
    x = op.Reshape(op.Transpose(x, perm=[0, 2, 3, 1]), [0, *sizes])
    return op.Transpose(x, perm=[0, 3, 1, 2])


def _pixels(op: ObservedEditor, node: Node) -> float:
    batch, _, height, width = op.shapes[node.outputs[0]]
    return batch * op.growth * height * width
