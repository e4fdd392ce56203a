"""Deformable convolutions: each tap is sampled, and a 1 x 1 convolution mixes the samples."""

import itertools
import math

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import MMDEPLOY, TENSORRT, expands
from trtforge.compiler.graph.values import FLOAT, INT64, Value, padded, sizes


@expands("DeformConv")
def deformable_convolution(op: Editor, *inputs: Value) -> Value:
    """Write DeformConv over any number of axes. Its kernel's size must be known."""
    x, weight, offsets, bias, mask = padded(inputs, 5)
    kernel: Value = op.attribute("kernel_shape") or (sizes(weight) or [])[2:]
    if not kernel or None in kernel:
        return None
    rank, taps = len(kernel), math.prod(kernel)
    batch, area = op.size(x, 0), op.Shape(offsets, start=2)
    # Each group of channels that shares its offsets is sampled as an image of its own.
    images = op.Mul(batch, op.attribute("offset_group", 1))
    grouped = op.Reshape(x, op.Concat(images, [-1], op.Shape(x, start=2), axis=0))
    shifts = op.Reshape(offsets, op.Concat(images, [taps, rank], area, axis=0))
    positions = [_tap_positions(op, shifts, kernel, axis) for axis in range(rank)]
    sample = _by_grid_sample if rank == 2 else _by_corners
    samples = sample(op, grouped, positions)
    if mask is not None:
        samples = op.Mul(samples, op.Reshape(mask, op.Concat(images, [1, taps, -1], axis=0)))
    channels = op.Mul(op.size(x, 1), taps)
    columns = op.Reshape(samples, op.Concat(batch, channels, area, axis=0))
    if (values := op.weight(weight)) is None:
        pointwise = op.Reshape(weight, [0, -1, *[1] * rank])
    else:
        pointwise = values.reshape(len(values), -1, *[1] * rank)
    operands = [columns, pointwise] if bias is None else [columns, pointwise, bias]
    return op.Conv(*operands, group=op.attribute("group", 1), kernel_shape=[1] * rank)


def _tap_positions(op: Editor, shifts: Value, kernel: list[int], axis: int) -> Value:
    """Return where each tap reads along one axis, in pixels, as [images, taps, outputs]."""
    rank = len(kernel)
    stride = op.attribute("strides", [1] * rank)[axis]
    dilation = op.attribute("dilations", [1] * rank)[axis]
    before = op.attribute("pads", [0] * rank)[axis]
    in_window = np.indices(kernel)[axis].reshape(-1, *[1] * rank) * dilation - before
    windows = op.Reshape(op.Mul(op.count(shifts, 3 + axis), stride), [-1, *[1] * (rank - 1 - axis)])
    regular = op.Cast(op.Add(windows, in_window), to=FLOAT)
    return op.Reshape(op.Add(op.Gather(shifts, axis, axis=2), regular), [0, 0, -1])


def _by_grid_sample(op: Editor, x: Value, positions: list[Value]) -> Value:
    """Sample an image bilinearly, with zeros outside it, as [images, channels, taps, outputs]."""
    coordinates = []
    for axis, position in enumerate(positions):
        length = op.Cast(op.size(x, 2 + axis), to=FLOAT)
        centred = op.Sub(op.Div(op.Add(op.Mul(position, 2.0), 1.0), length), 1.0)
        coordinates.append(op.Unsqueeze(centred, [3]))
    return op.GridSample(x, op.Concat(*reversed(coordinates), axis=3))


def _by_corners(op: Editor, x: Value, positions: list[Value]) -> Value:
    """Do the same for a signal or a volume, as a weighted sum of the cells around each position."""
    cells, terms = op.Reshape(x, [0, 0, -1]), []
    floors = [op.Floor(position) for position in positions]
    for corner in itertools.product((0.0, 1.0), repeat=len(positions)):
        index, share = op.tensor(0), op.tensor(1.0)
        for axis, step in enumerate(corner):
            length, cell = op.size(x, 2 + axis), op.Add(floors[axis], step)
            whole = op.Cast(cell, to=INT64)
            inside = op.Min(op.Max(whole, 0), op.Sub(length, 1))
            nearness = op.Sub(1.0, op.Abs(op.Sub(positions[axis], cell)))
            share = op.Mul(share, op.Where(op.Equal(inside, whole), nearness, 0.0))
            index = op.Add(op.Mul(index, length), inside)
        for_each_channel = op.Concat([1], op.size(x, 1), [1], axis=0)
        found = op.GatherElements(
            cells, op.Expand(op.Reshape(index, [0, 1, -1]), for_each_channel), axis=2
        )
        shaped = op.Reshape(found, op.Concat([0, 0], op.Shape(share, start=1), axis=0))
        terms.append(op.Mul(shaped, op.Unsqueeze(share, [1])))
    return op.plus(*terms)


@expands("MMCVDeformConv2d", "MMCVModulatedDeformConv2d", domain=MMDEPLOY)
@expands("ModulatedDeformConv2d", domain=TENSORRT)
def deformable_plugin(op: Editor, x: Value, offsets: Value, *rest: Value) -> Value:
    """Write the plugin nodes of mmcv, mmdeploy and TensorRT as a DeformConv."""
    mask, weight, bias = padded(rest if "Modulated" in op.node.op_type else [None, *rest], 3)
    strides, dilations, pads = (
        np.resize(op.attribute(name, default), 2).tolist()
        for name, default in (("stride", 1), ("dilation", 1), ("padding", 0))
    )
    if np.size(twice := op.attribute("padding")) == 4:  # mmdeploy may write each size twice.
        pads = twice[::2]
    return op.DeformConv(
        *(x, weight, offsets, bias, mask),
        strides=strides,
        dilations=dilations,
        pads=pads * 2,
        group=op.attribute("groups") or op.attribute("group", 1),
        offset_group=op.attribute("deform_groups") or op.attribute("deformable_group", 1),
    )
