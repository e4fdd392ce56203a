"""Other ways to write one layer of a lowered graph, which lead TensorRT to other kernels."""

import math
from collections.abc import Collection, Mapping, Sequence

from onnx import ModelProto

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.expansions.apply import expanded_once
from trtforge.compiler.graph.expansions.registry import Expansion
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.values import END, FLOAT, Value, sizes
from trtforge.core.tensors import UNFUSED

MOST_COPIES = 64


def convolution_as_matmul(op: Editor, x: Value, weight: Value, bias: Value = None) -> Value:
    """Write a convolution whose kernel is its stride as a matmul over patches."""
    kernel, shape = (sizes(weight) or [None])[2:], sizes(x)
    is_plain = op.attribute("group", 1) == 1 and not any(op.attribute("pads", []))
    is_plain &= op.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if len(kernel) != 2 or not is_plain or list(op.attribute("strides", [1, 1])) != kernel:
        return None
    if shape is None or max(op.attribute("dilations", [1])) > 1:
        return None
    if any(
        size is None or size % (step or 1) for size, step in zip(shape[2:], kernel, strict=True)
    ):
        return None
    high, wide = (step or 1 for step in kernel)
    rows, columns = (shape[2] or 0) // high, (shape[3] or 0) // wide
    apart = op.Reshape(x, [0, 0, rows, high, columns, wide])
    patches = op.Reshape(op.Transpose(apart, perm=[0, 2, 4, 1, 3, 5]), [0, 0, 0, -1])
    matmul = op.MatMul(patches, op.Transpose(op.Flatten(weight, axis=1), perm=[1, 0]))
    return op.Transpose(op.plus(matmul, bias), perm=[0, 3, 1, 2])


def convolution_in_halves(op: Editor, x: Value, weight: Value, bias: Value = None) -> Value:
    """Write a convolution as two, each with about half of the filters."""
    filters = (sizes(weight) or [None])[0]
    if op.attribute("group", 1) != 1 or not filters or filters < 2:
        return None
    # Unequal, or TensorRT would merge them again.
    middle, halves = filters // 2 - 8 * (filters >= 32), []
    for start, end in ((0, middle), (middle, END)):
        own = (op.Slice(each, [start], [end], [0]) for each in (weight, bias) if each)
        halves.append(op.Conv(x, *own, **op.attributes()))
    return op.Concat(*halves, axis=1)


def matmul_of_matrices(op: Editor, x: Value, weight: Value) -> Value:
    """Write a matmul over several leading axes as one over a single long axis."""
    if len(sizes(weight) or ()) != 2 or len(sizes(x) or ()) < 3:
        return None
    matmul = op.MatMul(op.Flatten(x, axis=-1), weight)
    return op.Reshape(matmul, op.Concat(op.Shape(x, end=-1), op.size(weight, 1), axis=0))


def matmul_transposed(op: Editor, left: Value, right: Value) -> Value:
    """Write a matmul as the transpose of the matmul of the transposes."""
    ranks = [len(sizes(each) or ()) for each in (left, right)]
    if min(ranks) < 2:
        return None

    def transposed(x: Value, rank: int) -> Value:
        return op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])

    matmul = op.MatMul(transposed(right, ranks[1]), transposed(left, ranks[0]))
    return transposed(matmul, max(ranks))


def arithmetic_in_fp32(op: Editor, left: Value, right: Value, bias: Value = None) -> Value:
    """Write an operator of two operands, or the adding of a Gemm's bias, in fp32."""
    operator = op.node.op_type
    if operator == "Gemm":
        scaled = op.Mul(op.Cast(bias, to=FLOAT), op.attribute("beta", 1.0))
        operator, left, right = "Add", op.Gemm(left, right, **op.attributes("beta")), scaled
    return op.CastLike(op.make(operator, op.Cast(left, to=FLOAT), op.Cast(right, to=FLOAT)), left)


def softmax_spelled_out(op: Editor, x: Value) -> Value:
    """Write Softmax in elementary operators, in fp32."""
    wide, axes = op.Cast(x, to=FLOAT), [op.attribute("axis", -1)]
    powers = op.Exp(op.Sub(wide, op.ReduceMax(wide, axes)))
    return op.CastLike(op.Div(powers, op.ReduceSum(powers, axes)), x)


def layer_norm_spelled_out(op: Editor, x: Value, scale: Value, bias: Value = None) -> Value:
    """Write LayerNormalization in elementary operators, in fp32."""
    if op.needs_output(1, 2) or (shape := sizes(x)) is None:
        return None
    axes = list(range(op.attribute("axis", -1) % len(shape), len(shape)))
    normed = _normed(op, *_centred(op, op.Cast(x, to=FLOAT), axes))
    return op.plus(op.Mul(op.CastLike(normed, x), scale), bias)


def group_norm_spelled_out(op: Editor, x: Value, scale: Value, bias: Value) -> Value:
    """Write GroupNormalization or InstanceNormalization in elementary operators, in fp32."""
    normed = _normed(op, *centred_groups(op, x))
    # There is a gain for each channel, or in opset 18 for each group.
    rows = op.Reshape(op.CastLike(normed, x), op.Concat([0], op.Shape(scale), [-1], axis=0))
    shifted = op.Add(op.Mul(rows, op.Unsqueeze(scale, [1])), op.Unsqueeze(bias, [1]))
    return op.Reshape(shifted, op.Shape(x))


def centred_groups(op: Editor, x: Value) -> tuple[Value, Value]:
    """Stage the current norm's groups as rows in fp32, less their means, and their variances."""
    rows = op.Reshape(op.Cast(x, to=FLOAT), [0, op.attribute("num_groups", 0), -1])
    return _centred(op, rows, [2])


def _centred(op: Editor, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """Stage a tensor less its mean over some axes, and its variance over them."""
    centred = op.Sub(x, op.ReduceMean(x, axes))
    return centred, op.ReduceMean(op.Mul(centred, centred), axes)


def _normed(op: Editor, centred: Value, variance: Value) -> Value:
    return op.Div(centred, op.Sqrt(op.Add(variance, op.attribute("epsilon", 1e-5))))


def operands_expanded(op: Editor, left: Value, right: Value) -> Value:
    """Write an operator that broadcasts with both operands expanded first."""
    if (shape := sizes(left)) is not None and None not in shape and shape == sizes(right):
        return None
    wide = op.Expand(left, op.Shape(right))
    return op.make(op.node.op_type, wide, op.Expand(right, op.Shape(wide)))


def tile_as_gathers(op: Editor, x: Value, repeats: Value) -> Value:
    """Write a Tile as one Gather for each axis that it may repeat."""
    if (shape := sizes(x)) is None:
        return None
    counts, tiled = op.constant(repeats), x
    for axis in (axis for axis in range(len(shape)) if counts is None or counts[axis] != 1):
        size = op.Squeeze(op.size(x, axis))
        positions = op.Range(0, op.Mul(size, op.Gather(repeats, axis)), 1)
        tiled = op.Gather(tiled, op.Mod(positions, size), axis=axis)
    return None if tiled is x else tiled


def tile_as_concat(op: Editor, x: Value, repeats: Value) -> Value:
    """Write a Tile of fixed counts as one Concat for each axis that it repeats."""
    counts = op.constant(repeats)
    if counts is None or counts.min() < 1 or not 1 < math.prod(counts) <= MOST_COPIES:
        return None
    for axis, count in enumerate(counts.tolist()):
        x = op.Concat(*[x] * count, axis=axis) if count > 1 else x
    return x


def respelled(model: ModelProto, spellings: Mapping[str, Sequence[Expansion]]) -> ModelProto | None:
    """Give each named node the first of its spellings that applies. Return None if none does."""
    new, found = expanded_once(model, lambda node: spellings.get(node.name or "", ()))
    return tidied(new) if found else None


def with_unfused(model: ModelProto, tensors: Collection[str]) -> ModelProto:
    """Return a model in which each tensor is first made under a name that the builder looks for."""

    def mark(op: Editor) -> None:
        for name in sorted(tensors):
            value, marked = op.by_name[name], UNFUSED + name
            if not name.startswith(UNFUSED) and marked not in op.by_name:
                op.follow(value, op.Identity(value, into=name, name=marked), marked)

    return edited(model, mark)


ARITHMETIC = {"with its operands expanded": operands_expanded}
SPELLINGS: dict[str, dict[str, Expansion]] = {
    "Conv": {"as a matmul": convolution_as_matmul, "as two convolutions": convolution_in_halves},
    "MatMul": {"over two axes": matmul_of_matrices, "transposed": matmul_transposed},
    "Softmax": {"in elementary operators": softmax_spelled_out},
    "LayerNormalization": {"in elementary operators": layer_norm_spelled_out},
    "Tile": {"as a Concat": tile_as_concat, "as a Gather": tile_as_gathers},
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), ARITHMETIC),
}
"""By operator, and then by the words that a note uses."""
