"""`y[mask] = f(x[mask])`, as `f` of every row and a Where, so that no shape depends on the data."""

from collections.abc import Sequence
from typing import Any

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.values import BOOL, Value, made_by, sizes

# Each value of the result depends only on the same position in the inputs.
BY_ELEMENT = {
    "Abs", "Add", "And", "Atan", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp",
    "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity",
    "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or",
    "Pow", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign",
    "Sqrt", "Sub", "Tanh", "Where",
}  # fmt: skip
# Each row of the result depends only on that row of the first input.
BY_ROW = {"Gemm", "LayerNormalization", "LogSoftmax", "MatMul", "Softmax"}


def _mask_behind(indices: Value) -> Value:
    """The tensor whose non-zero positions these indices list. PyTorch adds an idle Expand."""
    turned = made_by(_before_round_trip(indices), "Transpose")
    found = turned and made_by(turned.inputs[0], "NonZero")
    mask = found and found.inputs[0]
    while step := made_by(mask, "Cast", "Expand"):
        is_idle = step.op_type == "Expand" and sizes(mask) and sizes(mask) == sizes(step.inputs[0])
        if not (is_idle or (step.op_type == "Cast" and step.inputs[0].dtype == BOOL)):
            break
        mask = step.inputs[0]
    return mask


def _before_round_trip(indices: Value) -> Value:
    """PyTorch makes the indices of a vector's mask a vector, expands it to itself, and back."""
    if not (column := made_by(indices, "Unsqueeze")) or not _is_column(indices):
        return indices
    vector = column.inputs[0]
    if expanded := made_by(vector, "Expand"):
        vector, like = expanded.inputs
        while (step := made_by(like, "Max", "Shape")) and len(step.inputs) == 1:
            like = step.inputs[0]
        if like is not vector:
            return indices
    squeezed = made_by(vector, "Squeeze")
    return squeezed.inputs[0] if squeezed and _is_column(squeezed.inputs[0]) else indices


def _is_column(value: Value) -> bool:
    return (sizes(value) or [])[1:] == [1]


@expands("ScatterND")
def masked_update(op: Editor, data: Value, indices: Value, updates: Value) -> Value:
    """Write a masked update as a Where. The rows that the mask leaves out are computed too."""
    mask, shape = _mask_behind(indices), sizes(data)
    if not (mask and shape and sizes(mask)) or op.attribute("reduction", "none") != "none":
        return None
    spread = _spread_values(op, mask, updates)
    mask, updates = spread or (mask, updates)
    rank, made = len(mask.shape), dict[Any, Value]()

    def for_all_rows(value: Value) -> Value:
        if value not in made:
            made[value] = rebuilt(value, value.producer())
        return made[value]

    def rebuilt(value: Value, node: Any) -> Value:
        if (weight := op.constant(value)) is not None:
            return value if weight.ndim <= len(shape) - rank or weight.size == 1 else None
        if node is None or node.domain:
            return None
        first, *others = node.inputs
        if node.op_type == "GatherND" and _mask_behind(others[0]) is mask:
            return op.Reshape(first, op.Concat([-1], op.Shape(first, start=rank), axis=0))
        if rank == len(shape) and _only_flattens(op, node, indices):
            return for_all_rows(first)
        if node.op_type in BY_ROW and len(shape) > rank and _keeps_rows(op, node):
            inputs = [for_all_rows(first), *others]
        elif node.op_type in BY_ELEMENT:
            inputs = [each and for_all_rows(each) for each in node.inputs]
        else:
            return None
        if any(old and new is None for old, new in zip(node.inputs, inputs, strict=True)):
            return None
        return op.make(node.op_type, *inputs, **node.attributes)

    if spread and _is_one_row(sizes(updates), len(shape), rank):
        values = updates
    elif op.constant(updates) is None and (rows := for_all_rows(updates)) is not None:
        if spread:
            rows = op.Expand(rows, op.Concat([1], op.Shape(data, start=rank), axis=0))
        values = op.Reshape(rows, op.Shape(data))
    else:
        return None
    chosen = op.Cast(mask, to=BOOL)
    if spare := list(range(rank, len(shape))):
        chosen = op.Unsqueeze(chosen, spare)
    return op.Where(chosen, values, data)


def _spread_values(op: Editor, mask: Value, updates: Value) -> tuple[Value, Value] | None:
    """The mask and the values as they were written, where the exporter has spread both out.

    It expands the mask to the whole tensor, and the values to a row for each true in the mask.
    """
    flat = made_by(updates, "Reshape")
    if not (flat and _is_vector(op, flat) and (spread := made_by(flat.inputs[0], "Expand"))):
        return None
    values, count = spread.inputs
    count = joined.inputs[0] if (joined := made_by(count, "Concat")) else count
    for operator in ("ReduceSum", "Cast", "Reshape"):
        if not (step := made_by(count, operator)):
            return None
        count = step.inputs[0]
    if count is not mask and (expanded := made_by(mask, "Expand")):
        mask = expanded.inputs[0]
    while count is not mask and (step := made_by(mask, "Unsqueeze")) and _adds_last_axes(op, step):
        mask = step.inputs[0]
    is_counted = count is mask and mask.dtype == BOOL and sizes(mask)
    return (mask, values) if is_counted else None


def _is_one_row(shape: Sequence[int | None] | None, data_rank: int, mask_rank: int) -> bool:
    """Whether values of this shape are the same for every row that a mask selects."""
    if shape is None or len(shape) > data_rank:
        return False
    return all(size == 1 for size in shape[::-1][data_rank - mask_rank :])


def _is_vector(op: Editor, reshape: Any) -> bool:
    return (target := op.constant(reshape.inputs[1])) is not None and target.tolist() == [-1]


def _adds_last_axes(op: Editor, unsqueeze: Any) -> bool:
    axes, before = op.constant(unsqueeze.inputs[1]), sizes(unsqueeze.inputs[0])
    if axes is None or before is None:
        return False
    return bool((axes % (len(before) + axes.size) >= len(before)).all())


def _keeps_rows(op: Editor, node: Any) -> bool:
    has_weights = all(op.constant(each) is not None for each in node.inputs[1:] if each)
    own = node.attributes
    return has_weights and own.get_int("axis", -1) in (-1, 1) and not own.get_int("transA", 0)


def _only_flattens(op: Editor, node: Any, indices: Value) -> bool:
    """PyTorch flattens the updates, and cuts them to the number of indices, which they have."""
    if node.op_type == "Reshape":
        return _is_vector(op, node)
    if node.op_type != "Slice" or (start := op.constant(node.inputs[1])) is None or start.any():
        return False
    end = node.inputs[2]
    while step := made_by(end, "Gather", "Shape", "Slice", "Unsqueeze"):
        end = step.inputs[0]
    return end is indices
