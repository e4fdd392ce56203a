"""Convolutions over few channels, which leave most of a tensor core idle, in wider forms."""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.draft import END, Draft, ints
from trtforge.core.tensors import Array

LANES = 8  # Tensor cores read 16-bit channels this many at a time.
TILE, WIDEST_GROUP = 32, 192  # The channels of a group that fill its kernel, and the most that pay.


def patches_as_product(draft: Draft) -> None:
    """A kernel as large as its stride cuts the image into patches, and multiplies each."""
    for node, weight in plain_convolutions(draft):
        filters, channels, tall, wide = weight.shape
        height, width = _sides(draft, node)
        tiles = attribute(node, "strides") == [tall, wide] and not any(attribute(node, "pads", ()))
        if not (tiles and tall > 2 and height and width) or height % tall or width % wide:
            continue
        rows, columns = height // tall, width // wide
        x = draft.add("Reshape", node.input[0], ints(0, channels, rows, tall, columns, wide))
        x = draft.add("Transpose", x, perm=[0, 2, 4, 1, 3, 5])
        x = draft.add("Reshape", x, ints(0, rows * columns, channels * tall * wide))
        x = draft.add("MatMul", x, weight.reshape(filters, -1).T, name=node.name)
        for bias in filter(None, node.input[2:]):
            x = draft.add("Add", x, bias)
        # In the order that what follows undoes, so that TensorRT makes no copy.
        if any(reader.op_type == "Reshape" for reader in draft.readers[node.output[0]]):
            x = draft.add("Transpose", x, perm=[0, 2, 1])
            draft.add("Reshape", x, ints(0, filters, rows, columns))
        else:
            x = draft.add("Reshape", x, ints(0, rows, columns, filters))
            draft.add("Transpose", x, perm=[0, 3, 1, 2])
        draft.replace(node)


def fold_stem(draft: Draft) -> None:
    """Stride 2 over an image is stride 1 over its 2 x 2 blocks, with four times the channels."""
    for node, weight in plain_convolutions(draft):
        filters, channels, *kernel = weight.shape
        sides, pads = _sides(draft, node), attribute(node, "pads", [0] * 4)
        even = all(side and side % 2 == 0 for side in sides)
        if not (even and channels < LANES and attribute(node, "strides") == [2, 2]):
            continue
        # Zeros before the kernel make its padding even, and zeros after it make its size even.
        margins = [(pad % 2, (pad + size) % 2) for pad, size in zip(pads, kernel, strict=False)]
        padded = np.pad(weight, [(0, 0), (0, 0), *margins])
        tall, wide = (size // 2 for size in padded.shape[2:])
        blocks = padded.reshape(filters, channels, tall, 2, wide, 2).transpose(0, 3, 5, 1, 2, 4)
        before = [(pad + 1) // 2 for pad in pads[:2]]
        after = [
            (sides[i] + pads[i] + pads[i + 2] - kernel[i]) // 2 + size - sides[i] // 2 - before[i]
            for i, size in enumerate((tall, wide))
        ]
        if min(after) >= 0:
            x = draft.add("SpaceToDepth", node.input[0], blocksize=2)
            folded = blocks.reshape(filters, 4 * channels, tall, wide)
            draft.add("Conv", x, folded, *node.input[2:], name=node.name, pads=before + after)
            draft.replace(node)


def pad_channels(draft: Draft) -> None:
    """Add zero channels and filters to a convolution, up to what tensor cores take at once."""
    for node, weight in plain_convolutions(draft):
        filters, extra = len(weight), -weight.shape[1] % LANES
        more = -filters % LANES if filters > 2 * LANES else 0
        # On one pixel, as in a gate, the padding would cost more than the whole convolution.
        if not (extra or more) or draft.shapes[node.output[0]][2:] == (1, 1):
            continue
        if not draft.wants(node):
            continue
        x, biases = node.input[0], [*filter(None, node.input[2:])]
        x = draft.add("Pad", x, ints(0, 0, 0, 0, 0, extra, 0, 0)) if extra else x
        biases = [draft.add("Pad", bias, ints(0, more)) if more else bias for bias in biases]
        y = draft.like(node, x, np.pad(weight, [(0, more), (0, extra), (0, 0), (0, 0)]), *biases)
        if more:
            draft.add("Slice", y, ints(0), ints(filters), ints(1))
        draft.replace(node)


def merge_groups(draft: Draft) -> None:
    """Narrow groups as fewer wide ones, whose weights are zero but for blocks on the diagonal."""
    for node, weight in convolutions(draft):
        groups, width = attribute(node, "group", 1), weight.shape[1]
        counts = [n for n in range(2, WIDEST_GROUP // width + 1) if groups % n == 0]
        fitting = [n for n in counts if n * width % TILE == 0]
        fitting += [n for n in counts if n * width >= 2 * TILE]
        # No form of a depthwise convolution is faster than TensorRT's own.
        if width == 1 or width % TILE == 0 or not (fitting and draft.wants(node)):
            continue
        merged, others = fitting[0], [(0, 0)] * (weight.ndim - 2)
        places = (n % merged * width for n in range(groups))
        blocks = (
            np.pad(block, [(0, 0), (place, (merged - 1) * width - place), *others])
            for block, place in zip(np.split(weight, groups), places, strict=True)
        )
        wide = np.concatenate([*blocks])
        draft.like(node, node.input[0], wide, *node.input[2:], group=groups // merged)
        draft.replace(node)


def merge_shortcuts(draft: Draft) -> None:
    """The sum of two 1 x 1 convolutions is one, over both inputs, and writes half as much."""
    pointwise = {
        node.output[0]: (node, weight)
        for node, weight in plain_convolutions(draft)
        if weight.shape[2:] == (1, 1)
        and not any(attribute(node, "pads", ()))
        and has_fixed_bias(draft, node)
        and draft.is_private(node.output[0])
    }
    for add in draft.nodes("Add"):
        if not set(add.input) <= pointwise.keys():
            continue
        sizes = [draft.fixed_sizes(name)[1:] for name in add.input]
        if sizes[0] != sizes[1] or draft.shapes[add.input[0]] != draft.shapes[add.input[1]]:
            continue  # One is broadcast over the other.
        if not draft.wants(add):
            continue
        nodes, weights = zip(*(pointwise[name] for name in add.input), strict=True)
        x = draft.add("Concat", *(_sampled(draft, node) for node in nodes), axis=1)
        biases = [bias for node in nodes for bias in fixed_biases(draft, node)]
        bias = sum(biases, np.zeros(len(weights[0]), "f"))
        draft.add("Conv", x, np.concatenate(weights, axis=1), bias, name=nodes[0].name)
        draft.replace(add)


def _sampled(draft: Draft, node: NodeProto) -> str:
    """The pixels that a 1 x 1 convolution reads."""
    if (strides := attribute(node, "strides", [1, 1])) == [1, 1]:
        return node.input[0]
    return draft.add("Slice", node.input[0], ints(0, 0), ints(END, END), ints(2, 3), ints(*strides))


def convolutions(draft: Draft, operator: str = "Conv") -> Iterator[tuple[NodeProto, Array]]:
    """Each convolution with no dilation or automatic padding, and its weights."""
    for node in draft.nodes(operator):
        dense = set(attribute(node, "dilations", [1])) == {1}
        explicit = attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
        if dense and explicit and (weight := draft.constant(node.input[1])) is not None:
            yield node, weight


def plain_convolutions(draft: Draft) -> Iterator[tuple[NodeProto, Array]]:
    """Those of them that are 2-D and have no groups."""
    for node, weight in convolutions(draft):
        if weight.ndim == 4 and attribute(node, "group", 1) == 1:
            yield node, weight


def has_fixed_bias(draft: Draft, node: NodeProto) -> bool:
    """Whether a convolution's bias, if it has one, is a weight."""
    return all(draft.weight_shape(bias) for bias in node.input[2:] if bias)


def fixed_biases(draft: Draft, node: NodeProto) -> list[Array]:
    """That weight's values, or none."""
    return [np.asarray(draft.constant(bias)) for bias in node.input[2:] if bias]


def _sides(draft: Draft, node: NodeProto) -> list[int]:
    return draft.fixed_sizes(node.input[0])[2:] or [0, 0]
