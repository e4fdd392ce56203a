"""Sums that an fp32 engine must take in short parts to stay exact.

TensorRT-RTX adds fp32 terms on tensor cores, which round towards zero. So a sum comes out small
by a share that grows with its length. Most models do not notice, and some magnify it.
"""

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce

import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.editor import Editor, edit_in_place
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.values import END, FLOAT, Node, Value, attribute
from trtforge.compiler.graph.widen import widened
from trtforge.core.precisions import PRECISIONS
from trtforge.core.tensors import Array, Arrays, is_float, relative_error

LOSS = 7e-9  # For each term, as measured on an H100.
LIMIT = PRECISIONS["fp32"].relative_error
# Of a part, in terms. The shortest is too short for tensor cores, and so loses nothing.
LENGTHS = (math.inf, 512, 128, 32, 4)
ALLOWANCE = LIMIT / 20  # For the sums at each length but the shortest.
MOST_MATMULS = 8  # For a matmul of two activations, whose every part is a node.

Sums = Sequence[tuple[Node, int]]
"""Nodes in their order, each with its number of terms."""


def with_short_sums(
    model: ModelProto,
    feed: Arrays,
    outputs: Sequence[str],
    kept: Collection[str] = (),
    libraries: Sequence[str] = (),
) -> ModelProto | None:
    """Return a graph whose long sums are in parts, or None if no loss would show in `outputs`.

    The nodes in `kept` stay as they are.
    """
    short = ObservedEditor(Observed(model, feed, libraries))
    sums = [
        (node, terms)
        for node in short.nodes("Conv", "MatMul")
        if node.name not in kept and short.is_float(node.outputs[0])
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
            short.replace(node, _in_parts(short, node, terms, int(longest)))
        sums = sums[:cut]
    return tidied(short.finish()) if short.changed else None


def _planted_loss(
    model: ModelProto, sums: Sums, feed: Arrays, outputs: Sequence[str], libraries: Sequence[str]
) -> Callable[[Sums, float], float]:
    """How far the outputs move when some sums lose what parts of some length would."""
    lossy, shares = widened(model), {node: f"{node.outputs[0].name}/share" for node, _ in sums}

    def plant(op: Editor) -> None:
        op.name_with("planted loss/")
        for share in shares.values():
            node: Value = op.by_name[share.removesuffix("/share")].producer()
            op.set_input(node, 0, op.Mul(node.inputs[0], op.add_input(share, FLOAT, [])))

    edit.add_outputs(lossy, outputs)
    edit_in_place(lossy, plant)
    run, whole = Session(lossy, libraries), feed | dict.fromkeys(shares.values(), np.ones((), "f"))
    expected = run(whole)

    def error(some: Sums, longest: float) -> float:
        left = {shares[n]: np.array(1 - LOSS * min(terms, longest)) for n, terms in some}
        actual = run(whole | left)
        return max(_distance(actual[name], expected[name]) for name in outputs)

    return error


def _in_parts(op: Editor, node: Node, terms: int, longest: int) -> Value:
    weight = op.weight(node.inputs[1])
    if weight is not None and node.op_type == "Conv":
        return _convolve(op, node, weight, longest)
    if weight is not None and weight.ndim == 2:
        return multiply_in_parts(op, node, weight, _parts(terms, longest))
    return _interleave(op, node, min(math.ceil(terms / longest), MOST_MATMULS))


def _terms(op: ObservedEditor, node: Node) -> int:
    """Return the length of a node's sums, or 0 for a form that is not taken in parts."""
    weight = op.weight_shape(node.inputs[1])
    if node.op_type == "Conv":
        return math.prod(weight[1:]) if weight and attribute(node, "group", 1) == 1 else 0
    shape = weight or op.shapes.get(node.inputs[1], ())
    return shape[-2] if shape[1:] else 0


def _distance(actual: Array, expected: Array) -> float:
    is_comparable = is_float(expected.dtype) and actual.shape == expected.shape
    return relative_error(actual, expected) if is_comparable else 0


def _parts(channels: int, most: int) -> int:
    """The fewest that are equal and short enough, or else one for each channel."""
    even = (parts for parts in range(1, channels) if channels % parts == 0)
    return next((n for n in even if channels // n <= most), channels)


def _convolve(op: Editor, node: Node, weight: Array, longest: int) -> Value:
    filters, channels, *kernel = weight.shape
    parts = _parts(channels, longest // math.prod(kernel))
    wide = op.like(node, node.inputs[0], np.concatenate(np.split(weight, parts, 1)), group=parts)
    total = op.ReduceSum(op.Reshape(wide, [0, parts, filters, -1]), [1], keepdims=0)
    for bias in filter(None, node.inputs[2:]):
        total = op.Add(total, op.Unsqueeze(bias, [1]))
    return op.Reshape(total, op.Concat([0, filters], op.Shape(wide, start=2), axis=0))


def multiply_in_parts(op: Editor, node: Node, weight: Array, parts: int) -> Value:
    """Stage a MatMul by a matrix as the sum of shorter ones, which are one batched matmul."""
    (length, columns), x = weight.shape, node.inputs[0]
    apart = op.Transpose(op.Reshape(x, [-1, parts, length // parts]), perm=[1, 0, 2])
    partial_sums = op.like(node, apart, weight.reshape(parts, -1, columns))
    return op.unflatten(op.ReduceSum(partial_sums, [0]), x, columns)


def _interleave(op: Editor, node: Node, parts: int) -> Value:
    """Give each part every so many terms, which suits a sum whose length varies."""

    def operands(start: int) -> list[Value]:
        sides = zip(node.inputs, (-1, -2), strict=True)
        return [op.Slice(x, [start], [END], [axis], [parts]) for x, axis in sides]

    first = op.like(node, *operands(0))
    return reduce(op.Add, (op.MatMul(*operands(start)) for start in range(1, parts)), first)
