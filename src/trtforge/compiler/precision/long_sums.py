"""Sums that an fp32 engine must take in short parts to stay exact.

TensorRT-RTX adds fp32 products on tensor cores, which round towards zero. So a sum comes out small
by a share that grows with its length. Most models do not notice, and some magnify it.
"""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.graph.widen import widened
from trtforge.compiler.rewrites.draft import END, Draft, ints, multiply_in_parts
from trtforge.core.precisions import PRECISIONS
from trtforge.core.tensors import Array, Arrays, is_float, relative_error

LOSS = 7e-9  # For each term, as measured on an H100.
LIMIT = PRECISIONS["fp32"].relative_error
# Of a part, in terms. The shortest is too short for tensor cores, and so loses nothing.
LENGTHS = (math.inf, 512, 128, 32, 4)
ALLOWANCE = LIMIT / 20  # For the sums at each length but the shortest.
MOST_PRODUCTS = 8  # For a product of two activations, whose every part is a node.

Sums = Sequence[tuple[NodeProto, int]]
"""Nodes in their order, each with its number of terms."""


def with_short_sums(
    model: ModelProto,
    feed: Arrays,
    outputs: Sequence[str],
    kept: Collection[str] = (),
    libraries: Sequence[str] = (),
) -> ModelProto | None:
    """None unless the loss would show in `outputs`. The nodes in `kept` stay as they are."""
    short = Draft(Observed(model, feed, libraries))
    sums = [
        (node, terms)
        for node in short.nodes("Conv", "MatMul")
        if node.name not in kept and short.is_float(node.output[0])
        if (terms := _terms(short, node)) > LENGTHS[-1]
    ]
    if not (sums and outputs):
        return None
    error = _planted_loss(model, sums, feed, outputs, libraries)
    if error(sums, math.inf) <= LIMIT:
        return None
    shortest = next((n for n in LENGTHS[1:-1] if error(sums, n) <= LIMIT / 2), LENGTHS[-1])

    def is_harmless(longest: float, tail: Sums) -> bool:
        return error(tail, longest) <= ALLOWANCE

    # What comes later is magnified less, and is often most of the work, so it gets longer parts.
    for longest in (each for each in LENGTHS if each >= shortest):
        tails = [sums[start:] for start in range(len(sums)) if longest > shortest]
        cut = bisect.bisect(tails, False, key=partial(is_harmless, longest))
        for node, terms in (each for each in sums[cut:] if each[1] > longest):
            _in_parts(short, node, terms, int(longest))
        sums = sums[:cut]
    return short.finish()


def _planted_loss(
    model: ModelProto, sums: Sums, feed: Arrays, outputs: Sequence[str], libraries: Sequence[str]
) -> Callable[[Sums, float], float]:
    """How far the outputs move when some sums lose what parts of some length would."""
    lossy, shares = widened(model), {n.output[0]: f"{n.output[0]}/share" for n, _ in sums}
    nodes = []
    for node in lossy.graph.node:
        if share := shares.get(node.output[0]):
            nodes.append(helper.make_node("Mul", [node.input[0], share], [f"{share}/lossy"]))
            node.input[0] = nodes[-1].output[0]
            lossy.graph.input.append(helper.make_tensor_value_info(share, TensorProto.FLOAT, []))
        nodes.append(node)
    edit.set_nodes(lossy.graph, nodes)
    edit.add_outputs(lossy, outputs)
    run, whole = Session(lossy, libraries), feed | dict.fromkeys(shares.values(), np.ones((), "f"))
    expected = run(whole)

    def error(some: Sums, longest: float) -> float:
        left = {shares[n.output[0]]: np.array(1 - LOSS * min(terms, longest)) for n, terms in some}
        actual = run(whole | left)
        return max(_distance(actual[name], expected[name]) for name in outputs)

    return error


def _in_parts(draft: Draft, node: NodeProto, terms: int, longest: int) -> None:
    weight = next((t for t in draft.model.graph.initializer if t.name == node.input[1]), None)
    if weight and node.op_type == "Conv":
        _convolve(draft, node, files.values(weight), longest)
    elif weight and len(weight.dims) == 2:
        multiply_in_parts(draft, node, files.values(weight), _parts(terms, longest))
    else:
        _interleave(draft, node, min(math.ceil(terms / longest), MOST_PRODUCTS))
    draft.replace(node)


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
