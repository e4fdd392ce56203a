"""softmax(q @ k.T * scale + mask) @ v as one Attention node, which TensorRT runs as one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import BOOL, INT32, INT64, Node, Value, attribute
from trtforge.compiler.graph.walk import activations, declared_inputs
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.patterns import match
from trtforge.core.tensors import Shape

STAY_FINITE = (
    "Add", "Cast", "Concat", "Expand", "Gather", "Identity", "Max", "Mul", "Reshape", "Slice",
    "Squeeze", "Sub", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
)  # fmt: skip
ON_SCORES = ("Add", "Cast", "Div", "Identity", "Mul", "Reshape", "Where")
SWAP = [0, 1, 3, 2]
LOWEST = np.finfo("f").min


@dataclass
class Match:
    """Attention that is spelled out in a form that one Attention node can replace."""

    last: Node
    query: Value
    key_transposed: Value
    mask: Value
    scale: float
    channels_first: bool
    """Whether the values and the result are transposed, as in a convolutional model."""


@dataclass
class Site:
    """Attention from its first matmul to its last, whatever is done to the scores in between."""

    first: Node
    last: Node
    operands: tuple[Value, ...]
    """The query, the key and the value. A MatMul reads the key transposed."""
    scale: float


def spelled_out_sites(op: ObservedEditor) -> Iterator[Site]:
    """Yield each attention that is spelled out, with any number of biases and masks."""
    for softmax in op.nodes("Softmax"):
        first, last = _scores(op, softmax.inputs[0]), _reader(op, softmax.outputs[0])
        if first and last and op.is_float(first.outputs[0]):
            (query, one), (key, other) = map(op.unscaled, first.inputs)
            yield Site(first, last, (query, key, last.inputs[1]), one * other)


def _scores(op: ObservedEditor, value: Value, depth: int = 8) -> Node | None:
    """Return the nearest matmul of two activations behind a tensor."""
    if (matmul := op.source(value, "MatMul")) and not op.weight_shape(matmul.inputs[1]):
        return matmul
    node = op.source(value, *ON_SCORES) if depth else None
    found = (_scores(op, each, depth - 1) for each in (node.inputs if node else ()))
    return next(filter(None, found), None)


def _reader(op: Editor, value: Value) -> Node | None:
    """Return the matmul that weighs the values by this tensor."""
    for node in op.readers(value):
        if node.op_type == "MatMul" and node.inputs[0] is value:
            return node
        if node.op_type in ON_SCORES and (matmul := _reader(op, node.outputs[0])):
            return matmul
    return None


def same_heads(shapes: Sequence[Shape]) -> bool:
    """Return whether each shape has four axes, of which the batch and the heads are alike."""
    return all(len(shape) == 4 and shape[:2] == shapes[0][:2] for shape in shapes)


def lowest_fill(op: ObservedEditor, mask: Value) -> float:
    """Return the lowest of the weights that a mask is made of, or minus infinity if unknown."""
    left, seen, lowest = [mask], set[Value](), 0.0
    while left:
        if (value := left.pop()) in seen or op.type_of(value) in (BOOL, INT32, INT64):
            continue
        seen.add(value)
        if node := op.source(value, *STAY_FINITE):
            left += filter(None, node.inputs)
        else:
            weight = op.weight(value)
            lowest = min(lowest, -np.inf if weight is None else float(weight.min(initial=0)))
    return lowest


@rewrite("attention", order=90, size_sensitive=True, opset=23)
def fuse_attention(op: ObservedEditor) -> None:
    """Replace each matmul, softmax and matmul with one Attention node."""
    matches = list(filter(None, (_match(op, node) for node in op.nodes("MatMul"))))
    idle = _idle_masks(op, {each.mask for each in matches if each.mask})
    for each in matches:
        op.replace(each.last, _fused(op, each, each.mask if each.mask not in idle else None))


def _fused(op: ObservedEditor, found: Match, mask: Value) -> Value:
    """Stage the Attention node. TensorRT wants heads of one size, so zeros widen the narrower."""
    left, right = found.last.inputs
    value = op.Transpose(left, perm=SWAP) if found.channels_first else right
    query, key = _with_head_size(op, found.query), _key(op, found.key_transposed)
    masks = [_full_mask(op, mask, query, key)] if mask else []
    value_size = op.shapes[left][2] if found.channels_first else op.shapes[right][3]
    if (wider := value_size - op.shapes[found.query][3]) > 0:
        query, key = (op.Pad(x, [0] * 7 + [wider]) for x in (query, key))
    elif wider:
        value = op.Pad(value, [0] * 7 + [-wider])
    result = op.Attention(query, key, value, *masks, name=found.last.name, scale=found.scale)
    result = op.Slice(result, [0], [wider], [3]) if wider < 0 else result
    return op.Transpose(result, perm=SWAP) if found.channels_first else result


def _with_head_size(op: ObservedEditor, query: Value) -> Value:
    """TensorRT's parser cannot work out a head size of -1 beside a dynamic number of tokens."""
    x = query
    while move := op.source(x, "Transpose"):
        x = move.inputs[0]
    cut = op.source(x, "Reshape")
    sizes = cut and op.source(cut.inputs[1], "Concat")
    if sizes and op.scalar(sizes.inputs[-1]) == -1 and not any(op.fixed_sizes(query)[2:3]):
        return op.Reshape(query, [0, 0, 0, op.shapes[query][3]])
    return query


def _nan_guard(op: Any, weights: Value, fill: Value) -> Any:
    return op.Where(op.IsNaN(weights), fill, weights)


def _match(op: ObservedEditor, last: Node) -> Match | None:
    weights, value = last.inputs
    turn = op.source(value, "Transpose")
    channels_first = bool(
        turn and attribute(turn, "perm") == SWAP and op.source(turn.inputs[0], "Softmax")
    )
    if turn and channels_first:
        weights, value = turn.inputs[0], weights
    guard = match(op, _nan_guard, op.source(weights, "Where"))
    if guard and op.scalar(guard["fill"]) == 0:
        weights = guard["weights"]  # PyTorch zeroes a wholly masked row, and so does Attention.
    softmax = op.source(weights, "Softmax")
    if not softmax or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    masking = op.source(softmax.inputs[0], "Add")
    choices = [masking.inputs, masking.inputs[::-1]] if masking else [(softmax.inputs[0], None)]
    for scores, mask in choices:
        raw, scale = op.unscaled(scores)
        if not (matmul := op.source(raw, "MatMul")):
            continue
        (query, first), (key, second) = map(op.unscaled, matmul.inputs)
        shapes = [op.shapes.get(x, ()) for x in (query, key, value, softmax.inputs[0])]
        if same_heads(shapes) and scale * first * second > 0:
            return Match(last, query, key, mask, scale * first * second, channels_first)
    return None


def _transpose_in_3d(op: Any, key: Value, flat: Value, apart: Value) -> Any:
    return op.Reshape(op.Transpose(op.Reshape(key, flat), perm=[0, 2, 1]), apart)


def _key(op: ObservedEditor, transposed: Value) -> Value:
    """Return the keys. PyTorch transposes them between two Reshapes, which can be left out."""
    found = match(op, _transpose_in_3d, op.source(transposed, "Reshape"))
    batch, heads, size, length = op.shapes[transposed]
    if found and op.shapes[found["key"]] == (batch, heads, length, size):
        return found["key"]
    return op.Transpose(transposed, perm=SWAP)


def _full_mask(op: ObservedEditor, mask: Value, query: Value, key: Value) -> Value:
    """Expand a mask, since Attention broadcasts one over the batch and the heads only."""
    shape = op.shapes[mask]
    if lowest_fill(op, mask) == LOWEST:  # ONNX Runtime's Attention takes it for minus infinity.
        mask = op.Max(mask, LOWEST / 2)
    if len(shape) == 4 and 1 not in shape[2:]:
        return mask
    return op.Expand(mask, op.Concat([1, 1], op.size(query, 2), op.size(key, 2), axis=0))


def _idle_masks(op: ObservedEditor, masks: set[Value]) -> set[Value]:
    """Return those that are zero for any input. Exporters write one where the model has none."""
    ports, moving = declared_inputs(op.seen.model).values(), activations(op.seen.model.graph)
    if not all(isinstance(d, int) or d == "batch" for port in ports for d in port.dims or ()):
        return set()
    fixed = op.evaluate(mask for mask in masks if mask.name not in moving)
    return {mask for mask, values in fixed.items() if not values.any()}
