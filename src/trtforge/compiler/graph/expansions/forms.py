"""Forms of standard operators that TensorRT refuses, or computes wrongly."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from onnx import TensorProto

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.norm_spellings import GAINS_BY_CHANNEL
from trtforge.compiler.graph.values import (
    BOOL,
    END,
    FLOAT,
    INT32,
    Value,
    fixed_shape,
    made_by,
    sizes,
)
from trtforge.core.tensors import Array

MOST_OF_TOP = 3840
MOST_SLICES = 49  # TensorRT-RTX takes minutes to compile a few hundred as one kernel.
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@expands("TopK")
def top_in_rounds(op: Editor, x: Value, k: Value) -> Value:
    """Write a long TopK in rounds, each of which hides what it took from the next."""
    count, axis = op.constant(k), op.attribute("axis", -1)
    if count is None or count.item() <= MOST_OF_TOP or x.dtype != FLOAT:
        return None
    # What is hidden must rank below everything that is left, infinities included.
    most, sign = np.finfo(np.float32).max, -1 if op.attribute("largest", 1) else 1
    left, rounds = op.Clip(x, -most, most), list[Value]()
    for start in range(0, count.item(), MOST_OF_TOP):
        if rounds:
            hidden = op.Expand(sign * np.inf, op.Shape(rounds[-1]))
            left = op.ScatterElements(left, rounds[-1], hidden, axis=axis)
        size = min(MOST_OF_TOP, count.item() - start)
        rounds.append(op.TopK(left, [size], outputs=2, **op.attributes())[1])
    indices = op.Concat(*rounds, axis=axis)
    return op.GatherElements(x, indices, axis=axis), indices


@expands("GroupNormalization")
def gains_by_group(op: Editor, x: Value, scale: Value, bias: Value) -> Value:
    """Write one of an old opset as an instance norm, since ONNX's converter would break it."""
    if op.model.opset_imports[""] >= GAINS_BY_CHANNEL:
        return None
    rows = op.Reshape(x, [0, op.attribute("num_groups"), -1])
    normed = op.InstanceNormalization(rows, scale, bias, **op.attributes("num_groups"))
    return op.Reshape(normed, op.Shape(x))


def _window(op: Editor) -> tuple[Array, Array, Array, Array] | None:
    """A pool's reach, strides, and pads before and after. In ceil mode more is added after."""
    if op.attribute("auto_pad", "NOTSET") != "NOTSET" or op.needs_output(1):
        return None
    kernel = np.array(op.attribute("kernel_shape"))
    reach = (kernel - 1) * np.array(op.attribute("dilations", 1)) + 1
    before, after = np.reshape(op.attribute("pads", [0, 0] * len(kernel)), (2, -1))
    return reach, np.array(op.attribute("strides", [1] * len(kernel))), before, after


def _ceil_pads(op: Editor, reach: Array, strides: Array, after: Array) -> Array:
    """A last window may overhang, but must start inside the input."""
    return np.minimum(after + strides - 1, reach - 1) if op.attribute("ceil_mode") else after


def _pad(op: Editor, x: Value, before: Array, after: Array, value: float = 0.0) -> Value:
    return op.Pad(x, [0, 0, *before, 0, 0, *after], value) if (before + after).any() else x


@expands("AveragePool", "MaxPool")
def pool_in_floor_mode(op: Editor, x: Value) -> Value:
    """Write a pool in ceil mode with pads, as TensorRT keeps a window that starts in padding."""
    if not op.attribute("ceil_mode") or not (window := _window(op)):
        return None
    reach, strides, before, after = window
    if (after + strides <= reach).all():
        return None
    total = _ceil_pads(op, reach, strides, after)
    if op.attribute("count_include_pad"):
        x, before, total = _pad(op, x, before, after), 0 * before, total - after
    own = op.attributes("ceil_mode", "pads", "count_include_pad")
    return op.make(op.node.op_type, x, pads=[*map(int, [*before, *total])], **own)


@expands("AveragePool", "MaxPool")
def dilated_pool(op: Editor, x: Value) -> Value:
    """Write a dilated pool as one strided slice for each position in the window."""
    dilations = op.attribute("dilations", [1])
    is_large = math.prod(op.attribute("kernel_shape")) > MOST_SLICES
    if set(dilations) == {1} or is_large or x.dtype != FLOAT or not (window := _window(op)):
        return None
    reach, strides, before, after = window
    total, axes = _ceil_pads(op, reach, strides, after), list(range(2, 2 + len(reach)))

    def over_window(join: Any, wide: Value) -> Value:
        positions = itertools.product(*map(range, 0 * reach, reach, dilations))
        ends = (
            ([*at], [a + 1 - r or END for a, r in zip(at, reach, strict=True)]) for at in positions
        )
        return functools.reduce(join, (op.Slice(wide, *each, axes, strides) for each in ends))

    if op.node.op_type == "MaxPool":
        return over_window(op.Max, _pad(op, x, before, total, -np.inf))
    ones = op.Expand(1.0, op.Concat([1, 1], op.Shape(x, start=2), axis=0))
    counted = _pad(op, ones, before, after, float(op.attribute("count_include_pad", 0)))
    count = over_window(op.Add, _pad(op, counted, 0 * before, total - after))
    return op.Div(over_window(op.Add, _pad(op, x, before, total)), count)


@expands("SpaceToDepth")
def channels_before_blocks(op: Editor, x: Value) -> Value:
    """Reorder the channels after a SpaceToDepth in CRD mode, since TensorRT ignores the mode."""
    if op.attribute("mode") != "CRD":
        return None
    plain, block = op.SpaceToDepth(x, **op.attributes("mode")), op.attribute("blocksize")
    apart = op.Reshape(plain, op.Concat([0, block**2, -1], op.Shape(plain, start=2), axis=0))
    return op.Reshape(op.Transpose(apart, perm=[0, 2, 1, 3, 4]), op.Shape(plain))


@expands("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Clip", "MaxPool", *COMPARISONS)
def on_bytes(op: Editor, *inputs: Value) -> Value:
    """Compute on bytes in a wider type. TensorRT can only cast uint8, and clips int8 wrongly."""
    kind, operator = inputs[0].dtype, op.node.op_type
    is_narrow = kind == TensorProto.UINT8 or (kind == TensorProto.INT8 and operator == "Clip")
    if not is_narrow or op.needs_output(1):
        return None
    weights = [op.constant(each) for each in inputs]
    floats = [
        each and (op.Cast(each, to=FLOAT) if weight is None else weight.astype(np.float32))
        for each, weight in zip(inputs, weights, strict=True)
    ]
    if operator in ("Add", "Sub", "Mul", "Div", "Mod"):
        whole = op.make(operator, *(op.Cast(each, to=INT32) for each in floats), **op.attributes())
        return op.Cast(op.Cast(op.Mod(whole, np.int32(256)), to=FLOAT), to=kind)
    result = op.make(operator, *floats, **op.attributes())
    return result if operator in COMPARISONS else op.Cast(result, to=kind)


@expands("Add")
def filled_term(op: Editor, *terms: Value) -> Value:
    """Add a number in place of a filled tensor after a convolution.

    TensorRT-RTX takes such a tensor for the convolution's bias, and fails.
    """
    for conv, term in (terms, terms[::-1]):
        if made_by(conv, "Conv", "ConvTranspose") and (fill := made_by(term, "ConstantOfShape")):
            value = fill.attributes.get_tensor("value")
            number = value.numpy().reshape(()) if value else 0
            return op.Expand(op.Add(conv, number) if number else conv, fill.inputs[0])
    return None


@expands("AffineGrid")
def affine_grid(op: Editor, theta: Value, size: Value) -> Value:
    """Write AffineGrid for a known rank. TensorRT cannot follow the branches of ONNX's own form."""
    if not (length := fixed_shape(size)):
        return None
    rank, aligned, terms = length[0] - 2, op.attribute("align_corners", 0), list[Value]()
    matrix = op.Unsqueeze(theta, list(range(1, rank + 1)))
    for column, axis in enumerate(reversed(range(rank))):
        count = op.Gather(size, 2 + axis)
        steps, width = (op.Cast(each, to=FLOAT) for each in (op.Range(0, count, 1), count))
        span = op.Max(op.Sub(width, 1.0), 1.0) if aligned else width
        positions = op.Sub(op.Div(op.Add(op.Mul(steps, 2.0), 1.0 - aligned), span), 1.0)
        positions = op.Reshape(positions, [-1] + [1] * (rank - axis))
        terms.append(op.Mul(positions, op.Gather(matrix, column, axis=-1)))
    return op.plus(*terms, op.Gather(matrix, rank, axis=-1))


@expands("ReduceMax", "ReduceMin")
def any_or_all(op: Editor, x: Value, *rest: Value) -> Value:
    """Reduce booleans by way of integers."""
    if x.dtype != BOOL:
        return None
    reduced = op.make(op.node.op_type, op.Cast(x, to=INT32), *rest, **op.attributes())
    return op.Greater(reduced, np.int32(0))


@expands("TensorScatter")
def cache_update(op: Editor, cache: Value, update: Value, starts: Value = None) -> Value:
    """Write TensorScatter as a Where.

    TensorRT would write in place, which needs an input and an output to share their memory.
    """
    if (shape := sizes(cache)) is None:
        return None
    rank, axis = len(shape), op.attribute("axis", -2) % len(shape)
    positions = op.Reshape(op.count(cache, axis), [-1] + [1] * (rank - axis - 1))
    if starts:
        positions = op.Sub(positions, op.Reshape(starts, [-1] + [1] * (rank - 1)))
    if op.attribute("mode") == "circular":
        positions = op.Mod(positions, op.size(cache, axis))
    inside = op.Min(op.Max(positions, 0), op.Sub(op.size(update, axis), 1))
    new = op.GatherElements(update, op.Expand(inside, op.Shape(cache)), axis=axis)
    return op.Where(op.Equal(inside, positions), new, cache)
