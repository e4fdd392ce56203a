"""How each operator is applied to a whole batch at once.

A rule takes the batch and the current node's inputs. It returns the node's results, or None for a
form that it does not know, and the node then runs once for each sample.
"""

from collections.abc import Callable
from string import ascii_lowercase
from typing import Any

import numpy as np

from trtforge.compiler.graph.branches import fixed_value
from trtforge.compiler.graph.expansions.einsum import explicit_equation
from trtforge.compiler.graph.per_sample.batch import Batch, Forms
from trtforge.compiler.graph.values import INT64, Value, padded

Results = list[Forms] | None
Rule = Callable[..., Results]
RULES: dict[str, Rule] = {}

ELEMENTWISE = (
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Celu",
    "Cos", "Cosh", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater",
    "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Less",
    "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mod", "Mul", "Neg", "Not", "Or", "Pow",
    "PRelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus",
    "Softsign", "Sqrt", "Sub", "Sum", "Tan", "Tanh", "ThresholdedRelu", "Where", "Xor",
)  # fmt: skip
ON_IMAGES = (
    "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace",
    "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LpPool",
    "LRN", "MaxPool", "SpaceToDepth",
)  # fmt: skip
REDUCTIONS = (
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
    "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
DEFAULT_AXIS = {
    "ArgMax": 0, "ArgMin": 0, "Gather": 0, "Hardmax": -1, "LayerNormalization": -1,
    "LogSoftmax": -1, "LpNormalization": -1, "RMSNormalization": -1, "Softmax": -1, "Split": 0,
    "TopK": -1,
}  # fmt: skip


def _rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _on_joined(batch: Batch, *inputs: Value, **changes: Any) -> list[Forms]:
    """Apply the current node to joined operands."""
    return [Forms(joined=each) for each in batch.op.again(*inputs, **changes)]


def _on_stacked(batch: Batch, *inputs: Value, **changes: Any) -> list[Forms]:
    """Apply the current node to stacked operands."""
    return [Forms(stacked=each) for each in batch.op.again(*inputs, **changes)]


def _result_shape(batch: Batch) -> list[int | None]:
    return batch.shape(batch.op.node.outputs[0])


@_rule(*ELEMENTWISE)
def _elementwise(batch: Batch, *inputs: Value) -> Results:
    shape = _result_shape(batch)

    def can_join(x: Value) -> bool:
        own = batch.shape(x)
        if not batch.varies(x):
            return len(own) < len(shape) or own[0] == 1
        return len(own) == len(shape) and own[0] is not None and own[0] == shape[0]

    if shape and all(map(can_join, inputs)):
        return _on_joined(batch, *(batch.joined(x) if batch.varies(x) else x for x in inputs))
    return _on_stacked(batch, *(batch.aligned(x, len(shape)) for x in inputs))


@_rule("CastLike", "Dropout")
def _with_settings(batch: Batch, x: Value, *rest: Value) -> Results:
    if batch.varies(*rest):
        return None
    if batch.rank(x):
        return _on_joined(batch, batch.joined(x), *rest)
    return _on_stacked(batch, batch.stacked(x), *rest)


@_rule("Clip")
def _clip(batch: Batch, x: Value, *bounds: Value) -> Results:
    if not batch.varies(*bounds):
        return _with_settings(batch, x, *bounds)
    clipped = batch.stacked(x)
    for operator, bound in zip(("Max", "Min"), bounds, strict=False):
        if bound is not None:
            clipped = batch.op.make(operator, clipped, batch.aligned(bound, batch.rank(x)))
    return [Forms(stacked=clipped)]


@_rule("DequantizeLinear", "QuantizeLinear")
def _quantizer(batch: Batch, x: Value, scale: Value, *rest: Value) -> Results:
    is_per_tensor = batch.shape(scale) in ([], [1])
    if is_per_tensor or (batch.rank(scale) == 1 and batch.op.attribute("axis", 1) % batch.rank(x)):
        return _with_settings(batch, x, scale, *rest)
    return None


@_rule(*ON_IMAGES)
def _on_images(batch: Batch, x: Value, *rest: Value) -> Results:
    if batch.varies(*rest) or batch.op.needs_output(1, 2):
        return None
    return _on_joined(batch, batch.joined(x), *rest)


@_rule("GridSample")
def _grid_sample(batch: Batch, x: Value, grid: Value) -> Results:
    return _on_joined(batch, batch.joined(x), batch.joined(grid))


@_rule("Pad")
def _pad(batch: Batch, x: Value, pads: Value, *rest: Value) -> Results:
    op, rank = batch.op, batch.rank(x)
    if batch.varies(pads, *rest) or any(rest[1:]):
        return None
    if (amounts := fixed_value(op, pads)) is not None and not amounts[::rank].any():
        return _on_joined(batch, batch.joined(x), pads, *rest)
    wider = op.Reshape(op.Pad(op.Reshape(pads, [2, rank]), [0, 1, 0, 0]), [-1])
    return _on_stacked(batch, batch.stacked(x), wider, *rest)


@_rule("Resize")
def _resize(batch: Batch, x: Value, *rest: Value) -> Results:
    op, (region, scales, sizes) = batch.op, padded(rest, 3)
    keeps_first = batch.shape(x)[0] is not None and batch.shape(x)[0] == _result_shape(batch)[0]
    if batch.varies(*rest) or not keeps_first or op.attribute("axes"):
        return None
    images = batch.joined(x)
    if sizes is not None and batch.shape(sizes) != [0]:
        sizes = op.Concat(op.size(images, 0), op.Slice(sizes, [1], [batch.rank(x)]), axis=0)
    return _on_joined(batch, images, region, scales, sizes)


@_rule("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(batch: Batch, x: Value, setting: Value = None) -> Results:
    op, shape = batch.op, _result_shape(batch)
    if all(shape) and shape[:1] == batch.shape(x)[:1] == [1]:
        return [Forms(joined=op.Reshape(batch.joined(x), [0, *shape[1:]], name=op.node.name))]
    if all(shape):
        target = [0, *shape]
    elif op.node.op_type == "Reshape":
        return _on_stacked(batch, batch.stacked(x), op.Concat(batch.size, setting, axis=0))
    elif setting is not None and (axes := fixed_value(op, setting)) is not None:
        axes = axes % max(len(shape), batch.rank(x))
        if axes.all():
            return _on_joined(batch, batch.joined(x), axes)
        return _on_stacked(batch, batch.stacked(x), axes + 1)
    else:
        target = op.Concat([0], op.Shape(*op.again(_first(batch, x), setting, name=None)), axis=0)
    return [Forms(stacked=op.Reshape(batch.stacked(x), target, name=op.node.name))]


def _first(batch: Batch, x: Value) -> Value:
    return batch.op.Gather(batch.stacked(x), 0)


def measure_one(batch: Batch, x: Value) -> list[Value]:
    """Apply a Shape or a Size to one sample. Its result is the same for all."""
    return batch.op.again(_first(batch, x))


@_rule("Expand")
def _expand(batch: Batch, x: Value, shape: Value) -> Results:
    return _on_stacked(batch, batch.aligned(x, len(_result_shape(batch))), shape)


@_rule("Tile")
def _tile(batch: Batch, x: Value, repeats: Value) -> Results:
    return _on_stacked(batch, batch.stacked(x), batch.op.Concat([1], repeats, axis=0))


@_rule("Transpose")
def _transpose(batch: Batch, x: Value) -> Results:
    order = batch.op.attribute("perm") or list(reversed(range(batch.rank(x))))
    if order[:1] == [0]:
        return _on_joined(batch, batch.joined(x))
    return _on_stacked(batch, batch.stacked(x), perm=[0, *(axis + 1 for axis in order)])


@_rule(*DEFAULT_AXIS)
def _along_an_axis(batch: Batch, x: Value, *rest: Value) -> Results:
    op = batch.op
    axis = op.attribute("axis", DEFAULT_AXIS[op.node.op_type]) % batch.rank(x)
    if not batch.varies(*rest):
        if axis:
            return _on_joined(batch, batch.joined(x), *rest)
        return _on_stacked(batch, batch.stacked(x), *rest, axis=1)
    if op.node.op_type != "Gather" or axis:
        return None
    indices = batch.stacked(rest[0])
    if not batch.varies(x):  # A table of embeddings.
        return _on_stacked(batch, x, indices)
    indices = op.Cast(op.Unsqueeze(indices, [-1]), to=INT64)
    return [Forms(stacked=op.GatherND(batch.stacked(x), indices, batch_dims=1, name=op.node.name))]


@_rule("Concat", "GatherElements", "ScatterElements")
def _side_by_side(batch: Batch, *inputs: Value) -> Results:
    axis = batch.op.attribute("axis", 0) % batch.rank(inputs[0])
    if axis and batch.op.node.op_type == "Concat":
        return _on_joined(batch, *map(batch.joined, inputs))
    return _on_stacked(batch, *map(batch.stacked, inputs), axis=axis + 1)


@_rule(*REDUCTIONS)
def _reduce(batch: Batch, x: Value, given: Value = None) -> Results:
    op, rank = batch.op, batch.rank(x)
    axes = np.zeros(0) if given is None else fixed_value(op, given)
    if axes is None or not rank or op.attribute("noop_with_empty_axes"):
        return None
    axes = axes.ravel() % rank if axes.size else np.arange(rank)
    if axes.all():
        return _on_joined(batch, batch.joined(x), given)
    return _on_stacked(batch, batch.stacked(x), axes + 1)


@_rule("Slice")
def _slice(batch: Batch, x: Value, starts: Value, ends: Value, *rest: Value) -> Results:
    given, steps = padded(rest, 2)
    axes = np.arange(batch.shape(starts)[0] or 0) if given is None else fixed_value(batch.op, given)
    if axes is None or not axes.size:
        return None
    if (axes := axes % batch.rank(x)).all():
        return _on_joined(batch, batch.joined(x), starts, ends, *rest)
    shifted = batch.op.CastLike(axes + 1, starts)
    return _on_stacked(batch, batch.stacked(x), starts, ends, shifted, steps)


@_rule("MatMul")
def _matmul(batch: Batch, left: Value, right: Value) -> Results:
    if not batch.varies(right) and batch.rank(right) <= 2:
        if batch.rank(left) > 1:
            return _on_joined(batch, batch.joined(left), right)
        return _on_stacked(batch, batch.stacked(left), right)
    if min(batch.rank(left), batch.rank(right)) < 2:
        return None
    rank = len(_result_shape(batch))
    return _on_stacked(batch, batch.aligned(left, rank), batch.aligned(right, rank))


@_rule("Gemm")
def _gemm(batch: Batch, x: Value, weight: Value, bias: Value = None) -> Results:
    has_rows = bias is not None and batch.rank(bias) == 2 and batch.shape(bias)[0] != 1
    if batch.varies(weight, bias) or has_rows or batch.op.attribute("transA"):
        return None
    return _on_joined(batch, batch.joined(x), weight, bias)


@_rule("Einsum")
def _einsum(batch: Batch, *inputs: Value) -> Results:
    equation = batch.op.attribute("equation")
    terms, result = explicit_equation(equation)
    letter = next(letter for letter in ascii_lowercase if letter not in equation)
    terms = [letter + t if batch.varies(x) else t for t, x in zip(terms, inputs, strict=True)]
    operands = (batch.stacked(x) if batch.varies(x) else x for x in inputs)
    return _on_stacked(batch, *operands, equation=f"{','.join(terms)}->{letter}{result}")
