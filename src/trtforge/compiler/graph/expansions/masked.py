"""`y[mask] = f(x[mask])`, as `f` of every row and a Where, so that no shape depends on the data."""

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
    found = (
        made_by(turned.inputs[0], "NonZero") if (turned := made_by(indices, "Transpose")) else None
    )
    mask = found and found.inputs[0]
    while step := made_by(mask, "Cast", "Expand"):
        is_idle = step.op_type == "Expand" and sizes(mask) and sizes(mask) == sizes(step.inputs[0])
        if not (is_idle or (step.op_type == "Cast" and step.inputs[0].dtype == BOOL)):
            break
        mask = step.inputs[0]
    return mask


@expands("ScatterND")
def masked_update(op: Editor, data: Value, indices: Value, updates: Value) -> Value:
    """Write a masked update as a Where. The rows that the mask leaves out are computed too."""
    mask, shape = _mask_behind(indices), sizes(data)
    if not (mask and shape and sizes(mask)) or op.attribute("reduction", "none") != "none":
        return None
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

    if op.constant(updates) is not None or (rows := for_all_rows(updates)) is None:
        return None
    chosen = op.Cast(mask, to=BOOL)
    if spare := list(range(rank, len(shape))):
        chosen = op.Unsqueeze(chosen, spare)
    return op.Where(chosen, op.Reshape(rows, op.Shape(data)), data)


def _keeps_rows(op: Editor, node: Any) -> bool:
    has_weights = all(op.constant(each) is not None for each in node.inputs[1:] if each)
    own = node.attributes
    return has_weights and own.get_int("axis", -1) in (-1, 1) and not own.get_int("transA", 0)


def _only_flattens(op: Editor, node: Any, indices: Value) -> bool:
    """PyTorch flattens the updates, and cuts them to the number of indices, which they have."""
    if node.op_type == "Reshape":
        return (target := op.constant(node.inputs[1])) is not None and target.tolist() == [-1]
    if node.op_type != "Slice" or (start := op.constant(node.inputs[1])) is None or start.any():
        return False
    end = node.inputs[2]
    while step := made_by(end, "Gather", "Shape", "Slice", "Unsqueeze"):
        end = step.inputs[0]
    return end is indices
