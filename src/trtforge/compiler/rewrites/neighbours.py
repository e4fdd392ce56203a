"""Convolutions that TensorRT has no good kernel for, as ones that make several pixels at once."""

import math
from itertools import count

import numpy as np

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.convolutions import (
    LANES,
    convolutions,
    fixed_biases,
    has_fixed_bias,
    plain_convolutions,
)
from trtforge.compiler.rewrites.draft import Draft, ints
from trtforge.core.tensors import Array

MOST_TAPS = 33  # A kernel of 128 takes over ten times as long as its work needs.
THIN = 32  # Channels.


def fold_taps(draft: Draft) -> None:
    """A long kernel over a sequence is a short one over blocks of it, laid along the channels."""
    for node, weight in convolutions(draft):
        if weight.ndim != 3 or weight.shape[2] <= MOST_TAPS or not has_fixed_bias(draft, node):
            continue
        filters, _, size = weight.shape
        (stride,) = attribute(node, "strides", [1])
        before, after = attribute(node, "pads", [0, 0])
        spans = ((2**n, (2**n - 1) * stride + size) for n in count())
        results, span = next((n, span) for n, span in spans if span <= MOST_TAPS * n * stride)
        block, x = results * stride, node.input[0]
        channels, taps = draft.shapes[x][1], math.ceil(span / block)
        length = draft.add("Add", draft.add("Shape", x, start=2), ints(before + after))
        # The last block's kernel may reach one block past the end.
        spare = draft.add("Sub", ints(after + 2 * block), draft.add("Mod", length, ints(block)))
        x = draft.add("Pad", x, draft.add("Concat", ints(0, 0, before, 0, 0), spare, axis=0))
        x = draft.add("Reshape", x, ints(0, channels, -1, block))
        x = draft.add("Transpose", x, perm=[0, 1, 3, 2])
        x = draft.add("Reshape", x, ints(0, channels * block, -1))
        moved = np.stack(_shifted(weight, results, stride, taps * block), axis=1)
        folded = moved.reshape(filters * results, -1, taps, block).swapaxes(2, 3)
        operands: list[Array] = [folded.reshape(filters * results, -1, taps)]
        operands += [np.repeat(bias, results) for bias in fixed_biases(draft, node)]
        y = draft.add("Conv", x, *operands, name=node.name, group=attribute(node, "group", 1))
        y = draft.add("Reshape", y, ints(0, filters, results, -1))
        y = draft.add("Reshape", draft.add("Transpose", y, perm=[0, 1, 3, 2]), ints(0, filters, -1))
        end = draft.add("Div", draft.add("Add", length, ints(stride - size)), ints(stride))
        draft.add("Slice", y, ints(0), end, ints(2))
        draft.replace(node)


def pair_pixels(draft: Draft) -> None:
    """Few filters leave half a tile empty. With the channels last, the pairs need no sorting."""
    for node, weight in plain_convolutions(draft):
        (filters, channels, _, wide), last = weight.shape, node
        height, width = draft.fixed_sizes(node.output[0])[2:] or (0, 0)
        is_thin = all(LANES < each <= THIN and not each % LANES for each in (filters, channels))
        is_dense = set(attribute(node, "strides", [1])) == {1} and wide > 1
        if not (is_thin and is_dense and height and width and width % 2 == 0):
            continue
        if not (has_fixed_bias(draft, node) and draft.wants(node)):
            continue
        both = np.concatenate(_shifted(weight, 2, 1, wide + 1))
        biases = (np.tile(bias, 2) for bias in fixed_biases(draft, node))
        y = draft.like(
            node, node.input[0], both, *biases, strides=[1, 2], kernel_shape=both.shape[2:]
        )
        if draft.is_private(last.output[0]) and draft.readers[last.output[0]][0].op_type == "Relu":
            y = draft.like(last := draft.readers[last.output[0]][0], y)
        y = draft.add("Transpose", y, perm=[0, 2, 3, 1])
        y = draft.add("Reshape", y, ints(0, height, width, filters))
        draft.add("Transpose", y, perm=[0, 3, 1, 2])
        draft.replace(last)


def upsample_by_subpixels(draft: Draft) -> None:
    """A transposed convolution whose kernels do not overlap is a 1 x 1 one and a pixel shuffle."""
    for node, weight in convolutions(draft, "ConvTranspose"):
        side, named = weight.shape[-1], {each.name for each in node.attribute}
        tiles = [*weight.shape[2:]] == attribute(node, "strides") == [side, side]
        margins = [*attribute(node, "pads", ()), *attribute(node, "output_padding", ())]
        is_plain = attribute(node, "group", 1) == 1 and "output_shape" not in named
        if not (tiles and is_plain and has_fixed_bias(draft, node)) or any(margins):
            continue
        if draft.wants(node):
            stacked = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1)
            biases = (np.tile(bias, side * side) for bias in fixed_biases(draft, node))
            y = draft.add("Conv", node.input[0], stacked, *biases, name=node.name)
            draft.add("DepthToSpace", y, blocksize=side)
            draft.replace(node)


def _shifted(weight: Array, copies: int, step: int, width: int) -> list[Array]:
    """Kernels for results that are `step` apart, each among zeros in a window of one width."""
    rest, others = width - weight.shape[-1], [(0, 0)] * (weight.ndim - 1)
    return [np.pad(weight, [*others, (n * step, rest - n * step)]) for n in range(copies)]
