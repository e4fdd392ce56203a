"""Convolutions that TensorRT has no good kernel for, as ones that make several pixels at once."""

import math
from itertools import count

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import attribute
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.activations import activation_after
from trtforge.compiler.rewrites.convolutions import (
    ALIGNMENT,
    convolutions,
    fixed_biases,
    has_fixed_bias,
    has_stride_1,
    plain_convolutions,
)
from trtforge.core.tensors import Array

MOST_TAPS = 33  # A kernel of 128 takes over ten times as long as its work needs.
THIN = 32  # Channels.


@rewrite("taps", order=140)
def fold_taps(op: ObservedEditor) -> None:
    """Write a long 1-D kernel as a short one over blocks, which are laid along the channels."""
    for node, weight in convolutions(op):
        if weight.ndim != 3 or weight.shape[2] <= MOST_TAPS or not has_fixed_bias(op, node):
            continue
        filters, _, size = weight.shape
        (stride,) = attribute(node, "strides", [1])
        before, after = attribute(node, "pads", [0, 0])
        spans = ((2**n, (2**n - 1) * stride + size) for n in count())
        results, span = next((n, span) for n, span in spans if span <= MOST_TAPS * n * stride)
        block, x = results * stride, node.inputs[0]
        channels, taps = op.shapes[x][1], math.ceil(span / block)
        length = op.Add(op.Shape(x, start=2), [before + after])
        # The last block's kernel may reach one block past the end.
        spare = op.Sub([after + 2 * block], op.Mod(length, [block]))
        x = op.Pad(x, op.Concat([0, 0, before, 0, 0], spare, axis=0))
        x = op.Transpose(op.Reshape(x, [0, channels, -1, block]), perm=[0, 1, 3, 2])
        x = op.Reshape(x, [0, channels * block, -1])
        moved = np.stack(_shifted(weight, results, stride, taps * block), axis=1)
        folded = moved.reshape(filters * results, -1, taps, block).swapaxes(2, 3)
        operands: list[Array] = [folded.reshape(filters * results, -1, taps)]
        operands += [np.repeat(bias, results) for bias in fixed_biases(op, node)]
        y = op.Conv(x, *operands, name=node.name, group=attribute(node, "group", 1))
        y = op.Transpose(op.Reshape(y, [0, filters, results, -1]), perm=[0, 1, 3, 2])
        y = op.Reshape(y, [0, filters, -1])
        op.replace(node, op.Slice(y, [0], op.Div(op.Add(length, [stride - size]), [stride]), [2]))


@rewrite("pairs", order=170)
def pair_pixels(op: ObservedEditor) -> None:
    """Make two neighbouring pixels at once, where few filters leave half a tile empty.

    With the channels last, the pairs need no sorting.
    """
    for node, weight in plain_convolutions(op):
        (filters, channels, _, wide), activation = weight.shape, activation_after(op, node)
        height, width = op.fixed_sizes(node.outputs[0])[2:] or (0, 0)
        is_thin = all(ALIGNMENT < n <= THIN and not n % ALIGNMENT for n in (filters, channels))
        overlaps = has_stride_1(node) and wide > 1
        if not (is_thin and overlaps and height and width and width % 2 == 0):
            continue
        if not (has_fixed_bias(op, node) and op.wants(node)):
            continue
        both = np.concatenate(_shifted(weight, 2, 1, wide + 1))
        biases = (np.tile(bias, 2) for bias in fixed_biases(op, node))
        y = op.like(
            node, node.inputs[0], both, *biases, strides=[1, 2], kernel_shape=both.shape[2:]
        )
        y = activation.apply(op, y)
        y = op.Reshape(op.Transpose(y, perm=[0, 2, 3, 1]), [0, height, width, filters])
        op.replace(activation.last, op.Transpose(y, perm=[0, 3, 1, 2]))


@rewrite("subpixel", order=160)
def upsample_by_subpixels(op: ObservedEditor) -> None:
    """Write a transposed convolution with no overlap as a 1 x 1 one and a pixel shuffle."""
    for node, weight in convolutions(op, "ConvTranspose"):
        side = weight.shape[-1]
        tiles = [*weight.shape[2:]] == attribute(node, "strides") == [side, side]
        margins = [*attribute(node, "pads", ()), *attribute(node, "output_padding", ())]
        is_plain = attribute(node, "group", 1) == 1 and "output_shape" not in node.attributes
        if tiles and is_plain and has_fixed_bias(op, node) and not any(margins) and op.wants(node):
            stacked = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1)
            biases = (np.tile(bias, side * side) for bias in fixed_biases(op, node))
            y = op.Conv(node.inputs[0], stacked, *biases, name=node.name)
            op.replace(node, op.DepthToSpace(y, blocksize=side))


def _shifted(weight: Array, copies: int, step: int, width: int) -> list[Array]:
    """Return kernels for results that are `step` apart, each among zeros in one wide window."""
    rest, others = width - weight.shape[-1], [(0, 0)] * (weight.ndim - 1)
    return [np.pad(weight, [*others, (n * step, rest - n * step)]) for n in range(copies)]
