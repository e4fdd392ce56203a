"""Sums that an fp32 engine must take in short parts to stay exact.

TensorRT-RTX adds fp32 products on tensor cores, which round towards zero. So a sum comes out small
by a share that grows with its length. Most models do not notice, and some magnify it.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from trtforge.graph import files
from trtforge.graph.observe import values_of
from trtforge.graph.walk import attribute
from trtforge.precisions import PRECISIONS
from trtforge.rewrites.draft import END, Draft, ints, multiply_in_parts
from trtforge.tensors import Array, Arrays, is_float, relative_error

LOSS = 7e-9  # For each term, as measured on an H100.
LIMIT = PRECISIONS["fp32"].relative_error  # Parts aim at half of it.
LENGTHS = (512, 128, 32)  # Of a part, in terms. The first that is exact enough is used.
MOST_PRODUCTS = 8  # For a product of two activations, whose every part is a node.


def with_short_sums(
    model: ModelProto,
    feed: Arrays,
    outputs: Sequence[str],
    kept: Collection[str] = (),
    libraries: Sequence[str] = (),
) -> ModelProto | None:
    """None unless the loss would show in `outputs`. The nodes in `kept` stay as they are."""
    short, weights = Draft(model, feed, libraries), {t.name: t for t in model.graph.initializer}
    sums = [
        (node, terms)
        for node in short.nodes("Conv", "MatMul")
        if node.name not in kept and short.is_float(node.output[0])
        if (terms := _terms(short, node)) > LENGTHS[-1]
    ]
    if not (sums and outputs):
        return None
    expected = values_of(model, outputs, feed, libraries)

    def error(longest: float) -> float:
        lossy = Draft(model, feed)
        for node, terms in sums:
            share = np.array(1 - LOSS * min(terms, longest), "f")
            lossy.like(node, lossy.add("Mul", node.input[0], share), *node.input[1:])
            lossy.replace(node)
        actual = values_of(lossy.finish() or model, outputs, feed, libraries)
        return max(_distance(actual[name], expected[name]) for name in outputs)

    if error(math.inf) <= LIMIT:
        return None
    longest = next((each for each in LENGTHS[:-1] if error(each) <= LIMIT / 2), LENGTHS[-1])
    for node, terms in (each for each in sums if each[1] > longest):
        if node.op_type == "Conv":
            _convolve(short, node, files.values(weights[node.input[1]]), longest)
        elif len(short.weight_shape(node.input[1])) == 2:
            weight = files.values(weights[node.input[1]])
            multiply_in_parts(short, node, weight, _parts(terms, longest))
        else:
            _interleave(short, node, min(math.ceil(terms / longest), MOST_PRODUCTS))
        short.replace(node)
    return short.finish()


def _terms(draft: Draft, node: NodeProto) -> int:
    """0 for a form that is not taken in parts."""
    weight = draft.weight_shape(node.input[1])
    if node.op_type == "Conv":
        return math.prod(weight[1:]) if weight and attribute(node, "group", 1) == 1 else 0
    shape = weight or draft.shapes.get(node.input[1], ())
    return shape[-2] if shape[1:] else 0


def _distance(actual: Array, expected: Array) -> float:
    is_comparable = is_float(expected.dtype) and actual.shape == expected.shape
    return relative_error(actual, expected) if is_comparable else 0


def _parts(channels: int, most: int) -> int:
    """The fewest that are equal and short enough, or else one for each channel."""
    even = (parts for parts in range(1, channels) if channels % parts == 0)
    return next((n for n in even if channels // n <= most), channels)


def _convolve(draft: Draft, node: NodeProto, weight: Array, longest: int) -> None:
    filters, channels, *kernel = weight.shape
    parts = _parts(channels, longest // math.prod(kernel))
    wide = draft.like(node, node.input[0], np.concatenate(np.split(weight, parts, 1)), group=parts)
    apart = draft.add("Reshape", wide, ints(0, parts, filters, -1))
    total = draft.add("ReduceSum", apart, ints(1), keepdims=0)
    for bias in filter(None, node.input[2:]):
        total = draft.add("Add", total, draft.add("Unsqueeze", bias, ints(1)))
    sides = draft.add("Shape", wide, start=2)
    draft.add("Reshape", total, draft.add("Concat", ints(0, filters), sides, axis=0))


def _interleave(draft: Draft, node: NodeProto, parts: int) -> None:
    """Each part takes every so many terms, which suits a sum whose length varies."""

    def product(start: int) -> list[str]:
        span = ints(start), ints(END)
        sides = zip(node.input, (-1, -2), strict=True)
        return [draft.add("Slice", name, *span, ints(axis), ints(parts)) for name, axis in sides]

    total = draft.like(node, *product(0))
    for start in range(1, parts):
        total = draft.add("Add", total, draft.add("MatMul", *product(start)))
