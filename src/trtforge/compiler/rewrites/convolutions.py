"""Convolutions over few channels, which leave most of a tensor core idle, in wider forms."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import END, Node, Value, attribute
from trtforge.compiler.rewrites import rewrite
from trtforge.core.tensors import Array

ALIGNMENT = 8  # Tensor cores read 16-bit channels this many at a time.
FEW_PATCHES = 1024
TILE, WIDEST_GROUP = 32, 192  # The channels of a group that fill its kernel, and the most that pay.


@rewrite("patches", order=120)
def patches_as_matmul(op: ObservedEditor) -> None:
    """Write a convolution whose kernel is as large as its stride as a matmul over patches."""
    for node, weight in plain_convolutions(op):
        filters, channels, tall, wide = weight.shape
        height, width = _sides(op, node)
        tiles = attribute(node, "strides") == [tall, wide] and not any(attribute(node, "pads", ()))
        if not (tiles and tall > 2 and height and width) or height % tall or width % wide:
            continue
        rows, columns = height // tall, width // wide
        # Inside a model the patches must be copied out, which pays only where they are few.
        patches = op.shapes[node.inputs[0]][0] * op.growth * rows * columns
        if channels >= ALIGNMENT and patches > FEW_PATCHES:
            continue
        x = op.Reshape(node.inputs[0], [0, channels, rows, tall, columns, wide])
        x = op.Transpose(x, perm=[0, 2, 4, 1, 3, 5])
        x = op.Reshape(x, [0, rows * columns, channels * tall * wide])
        x = op.plus(op.MatMul(x, weight.reshape(filters, -1).T, name=node.name), *node.inputs[2:])
        # In the order that what follows undoes, so that TensorRT makes no copy.
        if any(reader.op_type == "Reshape" for reader in op.readers(node.outputs[0])):
            x = op.Reshape(op.Transpose(x, perm=[0, 2, 1]), [0, filters, rows, columns])
        else:
            x = op.Transpose(op.Reshape(x, [0, rows, columns, filters]), perm=[0, 3, 1, 2])
        op.replace(node, x)


@rewrite("stem", order=130)
def fold_stem(op: ObservedEditor) -> None:
    """Write a stride over an image as stride 1 over its blocks, which lie along the channels."""
    for node, weight in plain_convolutions(op):
        if weight.shape[1] < ALIGNMENT and (folded := over_blocks(op, node, weight)):
            x = op.SpaceToDepth(node.inputs[0], blocksize=folded.side)
            y = op.Conv(x, folded.weight, *node.inputs[2:], name=node.name, pads=folded.pads)
            op.replace(node, y)


class Folded(NamedTuple):
    """A convolution over square blocks of pixels, which are laid out as by SpaceToDepth."""

    side: int
    weight: Array
    pads: list[int]


def over_blocks(op: ObservedEditor, node: Node, weight: Array) -> Folded | None:
    """Return the convolution of stride 1 that does what this one of a larger stride does."""
    filters, channels, *kernel = weight.shape
    pads, (step, across) = attribute(node, "pads", [0] * 4), attribute(node, "strides", [1, 1])
    if step != across or step == 1 or not all(n and n % step == 0 for n in _sides(op, node)):
        return None
    # Zeros around the kernel make its padding and its size whole blocks.
    margins = [(-pad % step, (pad - size) % step) for pad, size in zip(pads, kernel, strict=False)]
    larger = np.pad(weight, [(0, 0), (0, 0), *margins])
    tall, wide = (size // step for size in larger.shape[2:])
    blocks = larger.reshape(filters, channels, tall, step, wide, step).transpose(0, 3, 5, 1, 2, 4)
    before = [math.ceil(pad / step) for pad in pads[:2]]
    after = [
        (pads[i] + pads[i + 2] - kernel[i]) // step + size - before[i]
        for i, size in enumerate((tall, wide))
    ]
    if min(after) < 0:
        return None
    return Folded(step, blocks.reshape(filters, -1, tall, wide), before + after)


@rewrite("channels", order=180)
def pad_channels(op: ObservedEditor) -> None:
    """Add zero channels and filters to a convolution, up to what tensor cores take at once."""
    for node, weight in plain_convolutions(op):
        filters, extra = len(weight), -weight.shape[1] % ALIGNMENT
        more = -filters % ALIGNMENT if filters > 2 * ALIGNMENT else 0
        # On one pixel, as in a gate, the padding would cost more than the whole convolution.
        if not (extra or more) or op.shapes[node.outputs[0]][2:] == (1, 1) or not op.wants(node):
            continue
        x = op.Pad(node.inputs[0], [0, 0, 0, 0, 0, extra, 0, 0]) if extra else node.inputs[0]
        biases = [op.Pad(bias, [0, more]) if more else bias for bias in node.inputs[2:] if bias]
        y = op.like(node, x, np.pad(weight, [(0, more), (0, extra), (0, 0), (0, 0)]), *biases)
        op.replace(node, op.Slice(y, [0], [filters], [1]) if more else y)


@rewrite("diagonal", order=150)
def merge_groups(op: ObservedEditor) -> None:
    """Merge a convolution's narrow groups into fewer wide ones, with block-diagonal weights."""
    for node, weight in convolutions(op):
        groups, width = attribute(node, "group", 1), weight.shape[1]
        counts = [n for n in range(2, WIDEST_GROUP // width + 1) if groups % n == 0]
        fitting = [n for n in counts if n * width % TILE == 0]
        fitting += [n for n in counts if n * width >= 2 * TILE]
        # No form of a depthwise convolution is faster than TensorRT's own.
        if width == 1 or width % TILE == 0 or not (fitting and op.wants(node)):
            continue
        merged, others = fitting[0], [(0, 0)] * (weight.ndim - 2)
        starts = (n % merged * width for n in range(groups))
        blocks = (
            np.pad(block, [(0, 0), (start, (merged - 1) * width - start), *others])
            for block, start in zip(np.split(weight, groups), starts, strict=True)
        )
        operands = node.inputs[0], np.concatenate([*blocks]), *node.inputs[2:]
        op.replace(node, op.like(node, *operands, group=groups // merged))


@rewrite("shortcuts", order=190)
def merge_shortcuts(op: ObservedEditor) -> None:
    """Write the sum of two 1 x 1 convolutions as one over both inputs, which writes less."""
    pointwise: dict[Value, tuple[Node, Array]] = {
        node.outputs[0]: (node, weight)
        for node, weight in plain_convolutions(op)
        if weight.shape[2:] == (1, 1)
        and not any(attribute(node, "pads", ()))
        and has_fixed_bias(op, node)
        and op.only_reader(node.outputs[0])
    }
    for add in (node for node in op.nodes("Add") if set(node.inputs) <= pointwise.keys()):
        left, right = ((op.fixed_sizes(x)[1:], op.shapes[x]) for x in add.inputs)
        if left != right or not op.wants(add):  # If they differ, one is broadcast over the other.
            continue
        nodes, weights = zip(*(pointwise[x] for x in add.inputs), strict=True)
        x = op.Concat(*(_sampled(op, node) for node in nodes), axis=1)
        biases = [bias for node in nodes for bias in fixed_biases(op, node)]
        bias = sum(biases, np.zeros(len(weights[0]), "f"))
        op.replace(add, op.Conv(x, np.concatenate(weights, axis=1), bias, name=nodes[0].name))


def _sampled(op: Editor, node: Node) -> Value:
    """Return the pixels that a 1 x 1 convolution reads."""
    if (strides := attribute(node, "strides", [1, 1])) == [1, 1]:
        return node.inputs[0]
    return op.Slice(node.inputs[0], [0, 0], [END, END], [2, 3], strides)


def convolutions(op: Editor, operator: str = "Conv") -> Iterator[tuple[Node, Array]]:
    """Yield each convolution that has no dilation or automatic padding, and its weights."""
    for node in op.nodes(operator):
        dense = set(attribute(node, "dilations", [1])) == {1}
        explicit = attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        if dense and explicit and (weight := op.weight(node.inputs[1])) is not None:
            yield node, weight


def plain_convolutions(op: Editor) -> Iterator[tuple[Node, Array]]:
    """Yield those of `convolutions` that are 2-D and have no groups."""
    for node, weight in convolutions(op):
        if weight.ndim == 4 and attribute(node, "group", 1) == 1:
            yield node, weight


def pointwise_convolutions(op: Editor) -> dict[Node, Array]:
    """Return the convolutions that compute each pixel from that pixel alone, and their matrices."""
    return {
        node: weight[..., 0, 0]
        for node, weight in plain_convolutions(op)
        if weight.shape[2:] == (1, 1)
        and has_stride_1(node)
        and not any(attribute(node, "pads", ()))
        if has_fixed_bias(op, node)
    }


def has_fixed_bias(op: Editor, node: Node) -> bool:
    """Return whether a convolution's bias, if it has one, is a weight."""
    return all(op.weight_shape(bias) for bias in node.inputs[2:] if bias)


def fixed_biases(op: Editor, node: Node) -> list[Array]:
    """Return the values of a convolution's bias in a list, which is empty if it has none."""
    return [np.asarray(op.weight(bias)) for bias in node.inputs[2:] if bias]


def whole_bias(op: Editor, node: Node) -> Array:
    """Return a convolution's bias, which is zeros if it has none."""
    return sum(fixed_biases(op, node), np.zeros(op.weight_shape(node.inputs[1])[0]))


def has_stride_1(node: Node) -> bool:
    """Return whether a convolution has a stride of 1."""
    return set(attribute(node, "strides", [1])) == {1}


def _sides(op: ObservedEditor, node: Node) -> list[int]:
    return op.fixed_sizes(node.inputs[0])[2:] or [0, 0]
