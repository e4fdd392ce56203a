"""Convolutions around an enlarged image, moved to where they and the Resize have least to do."""

import numpy as np

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import END, Node, Value, attribute, padded
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.convolutions import (
    has_fixed_bias,
    has_stride_1,
    plain_convolutions,
    pointwise_convolutions,
    whole_bias,
)
from trtforge.core.tensors import Array

# The ways to choose the nearest pixel that repeat each one twice, when a side is doubled.
DOUBLING = {
    "asymmetric": ("floor", "round_prefer_floor"),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "tf_half_pixel_for_nn": ("floor",),
}


@rewrite("levels", order=61)
def join_levels_before_widening(op: ObservedEditor) -> None:
    """Where levels are widened, enlarged, joined and mixed, leave the widening to the mixing."""
    matrices = pointwise_convolutions(op)
    for node, matrix in matrices.items():
        if not (concat := _joined_channels(op, node)):
            continue
        parts, columns = [*concat.inputs], _columns(op, concat, matrix.astype("d"))
        bias = whole_bias(op, node)
        for number, part in enumerate(concat.inputs):
            resize = _enlargement(op, part)
            first = op.source(x := resize.inputs[0] if resize else part, "Conv")
            if not (first and first in matrices and op.is_read_once(x)):
                continue
            filters, channels = matrices[first].shape
            if channels <= filters:
                parts[number] = _resized(op, resize, first.inputs[0]) if resize else first.inputs[0]
                bias = bias + columns[number] @ whole_bias(op, first)
                columns[number] = columns[number] @ matrices[first]
        if parts != [*concat.inputs]:
            weight = np.hstack(columns)[..., None, None]
            op.replace(node, op.like(node, op.like(concat, *parts), weight, bias))


@rewrite("pyramid", order=62)
def narrow_before_enlarging(op: ObservedEditor) -> None:
    """Write a 1 x 1 convolution over joined levels as a sum, with each wide level at its size."""
    for node, matrix in pointwise_convolutions(op).items():
        if not (concat := _joined_channels(op, node)):
            continue
        wide = (x for x in concat.inputs if op.shapes[x][1] > len(matrix))
        resizes = {x: resize for x in wide if (resize := _enlargement(op, x))}
        if not (resizes and op.wants(node)):
            continue
        terms, bias = [], node.inputs[2:]
        parts = zip(concat.inputs, _columns(op, concat, matrix), strict=True)
        # A convolution adds the sum so far as it writes, so those that are not enlarged come last.
        for x, columns in sorted(parts, key=lambda part: part[0] not in resizes):
            resize = resizes.get(x)
            y = op.like(node, resize.inputs[0] if resize else x, columns[..., None, None], *bias)
            terms.append(_resized(op, resize, y) if resize else y)
            bias = ()
        op.replace(node, op.plus(*terms))


@rewrite("upsample", order=162, size_sensitive=True)
def convolve_before_doubling(op: ObservedEditor) -> None:
    """Write a 3 x 3 convolution of repeated pixels as a 2 x 2 one of the image and a shuffle."""
    for node, weight in plain_convolutions(op):
        resize = _enlargement(op, node.inputs[0])
        keeps_size = weight.shape[2:] == (3, 3) and attribute(node, "pads") == [1] * 4
        if not (resize and _doubles(op, resize) and keeps_size and has_stride_1(node)):
            continue
        if not (has_fixed_bias(op, node) and op.wants(node)):
            continue
        corners = [(top, left) for top in (0, 1) for left in (0, 1)]
        # A source pixel weighs as much as its four copies together.
        summed = sum(np.pad(weight, [(0, 0), (0, 0), (i, 1 - i), (j, 1 - j)]) for i, j in corners)
        kernels = np.concatenate(
            [np.asarray(summed)[..., 1 - i :: 2, 1 - j :: 2] for i, j in corners]
        )
        operands = resize.inputs[0], kernels, np.tile(whole_bias(op, node), len(corners))
        y = op.DepthToSpace(op.Conv(*operands, name=node.name, pads=[1] * 4), blocksize=2)
        op.replace(node, op.Slice(y, [1, 1], [-1, -1], [2, 3]))


def _joined_channels(op: ObservedEditor, reader: Node) -> Node | None:
    """Return the Concat of channels that this node alone reads."""
    concat = op.source(x := reader.inputs[0], "Concat")
    return concat if concat and op.only_reader(x) and attribute(concat, "axis") in (1, -3) else None


def _columns(op: ObservedEditor, concat: Node, matrix: Array) -> list[Array]:
    """Return the share of a matrix that each input of a Concat meets."""
    return np.split(matrix, np.cumsum([op.shapes[x][1] for x in concat.inputs])[:-1], axis=1)


def _enlargement(op: ObservedEditor, y: Value) -> Node | None:
    """Return the Resize that makes a tensor, if each pixel is a weighted mean of pixels."""
    node = op.source(y, "Resize")
    if not node or not op.is_read_once(y) or "axes" in node.attributes:
        return None
    before, after = op.shapes[node.inputs[0]], op.shapes[y]
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    stretches = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    grows = before[:2] == after[:2] and np.prod(before) <= np.prod(after)
    return node if grows and stretches and not crops else None


def _doubles(op: ObservedEditor, resize: Node) -> bool:
    """Return whether a Resize repeats each pixel twice along each side, at every size."""
    x, _, scales, sizes = padded(resize.inputs, 4)
    if sizes:
        before, after = (op.fixed_sizes(each)[2:] for each in (x, resize.outputs[0]))
        is_twice = bool(before) and all(before) and after == [2 * side for side in before]
    else:
        is_twice = np.array_equal(np.asarray(op.weight(scales)), [1, 1, 2, 2])
    roundings = DOUBLING.get(attribute(resize, "coordinate_transformation_mode", "half_pixel"), ())
    repeats = attribute(resize, "nearest_mode", "round_prefer_floor") in roundings
    return is_twice and repeats and attribute(resize, "mode", "nearest") == "nearest"


def _resized(op: ObservedEditor, resize: Node, x: Value) -> Value:
    """Stage the same Resize of a tensor that has other channels."""
    before, _, scales, sizes = padded(resize.inputs, 4)
    if not sizes:
        return op.like(resize, x, None, scales)
    sides: Value = op.fixed_sizes(resize.outputs[0])[2:]
    if not (sides and all(sides)):
        sides = op.Slice(sizes, [2], [END])
    elif sides == op.fixed_sizes(before)[2:]:
        return x
    return op.like(resize, x, None, None, op.Concat(op.Shape(x, end=2), sides, axis=0))
