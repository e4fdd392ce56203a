"""softmax(q @ k.T * scale + mask) @ v as one Attention node, which TensorRT runs as one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trtforge.compiler.graph.walk import activations, attribute
from trtforge.compiler.rewrites.draft import Draft, ints
from trtforge.core.tensors import Shape

OPSET = 23
ON_SCORES = ("Add", "Cast", "Div", "Identity", "Mul", "Reshape", "Where")
LOWEST = np.finfo("f").min


@dataclass
class Match:
    last: NodeProto
    query: str
    key_transposed: str
    mask: str | None
    scale: float


@dataclass
class Product:
    """Attention from its first product to its last, whatever is done to the scores in between."""

    first: NodeProto
    last: NodeProto
    operands: tuple[str, ...]
    """The query, the key and the value. A MatMul reads the key transposed."""
    scale: float


def products(draft: Draft) -> Iterator[Product]:
    """Attention that is spelled out, with any number of biases and masks."""
    for softmax in draft.nodes("Softmax"):
        first = _scores(draft, softmax.input[0])
        last = _reader(draft, softmax.output[0])
        if first and last and draft.is_float(first.output[0]):
            (query, one), (key, other) = map(draft.unscaled, first.input)
            yield Product(first, last, (query, key, last.input[1]), one * other)


def _scores(draft: Draft, name: str, depth: int = 8) -> NodeProto | None:
    """The nearest product of two activations behind a tensor."""
    if (product := draft.source(name, "MatMul")) and not draft.weight_shape(product.input[1]):
        return product
    node = draft.source(name, *ON_SCORES) if depth else None
    found = (_scores(draft, each, depth - 1) for each in (node.input if node else ()))
    return next(filter(None, found), None)


def _reader(draft: Draft, name: str) -> NodeProto | None:
    """The product that weighs the values by this tensor."""
    for node in draft.readers[name]:
        if node.op_type == "MatMul" and node.input[0] == name:
            return node
        if node.op_type in ON_SCORES and (product := _reader(draft, node.output[0])):
            return product
    return None


def same_heads(shapes: Sequence[Shape]) -> bool:
    """Whether each has four axes, of which the batch and the heads are alike."""
    return all(len(shape) == 4 and shape[:2] == shapes[0][:2] for shape in shapes)


def fuse_attention(draft: Draft) -> None:
    """Replace each product, softmax and product with one Attention node."""
    matches = list(filter(None, (_match(draft, node) for node in draft.nodes("MatMul"))))
    idle = _idle_masks(draft, {match.mask for match in matches if match.mask})
    for match in matches:
        operands = [match.query, _key(draft, match.key_transposed), match.last.input[1]]
        if match.mask and match.mask not in idle:
            operands.append(_full_mask(draft, match.mask, *operands[:2]))
        draft.add("Attention", *operands, name=match.last.name, scale=match.scale)
        draft.replace(match.last)
        draft.needs_opset = OPSET


def _match(draft: Draft, last: NodeProto) -> Match | None:
    weights = last.input[0]
    guard = draft.source(weights, "Where")
    check = guard and draft.source(guard.input[0], "IsNaN")
    if guard and check and check.input[0] == guard.input[2] and draft.scalar(guard.input[1]) == 0:
        weights = guard.input[2]  # PyTorch zeroes a wholly masked row, and so does Attention.
    softmax = draft.source(weights, "Softmax")
    if not softmax or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    choices: list[tuple[str, str | None]] = [(softmax.input[0], None)]
    if masking := draft.source(softmax.input[0], "Add"):
        choices = [(masking.input[0], masking.input[1]), (masking.input[1], masking.input[0])]
    for scores, mask in choices:
        raw, scale = draft.unscaled(scores)
        if not (product := draft.source(raw, "MatMul")):
            continue
        (query, first), (key, second) = map(draft.unscaled, product.input)
        shapes = [draft.shapes.get(n, ()) for n in (query, key, last.input[1], softmax.input[0])]
        if same_heads(shapes) and scale * first * second > 0:
            return Match(last, query, key, mask, scale * first * second)
    return None


def _key(draft: Draft, transposed: str) -> str:
    """PyTorch transposes the keys between two Reshape nodes, which can be left out."""
    outer = draft.source(transposed, "Reshape")
    swap = outer and draft.source(outer.input[0], "Transpose")
    inner = swap and attribute(swap, "perm") == [0, 2, 1] and draft.source(swap.input[0], "Reshape")
    batch, heads, size, length = draft.shapes[transposed]
    if inner and draft.shapes[inner.input[0]] == (batch, heads, length, size):
        return inner.input[0]
    return draft.add("Transpose", transposed, perm=[0, 1, 3, 2])


def _full_mask(draft: Draft, mask: str, query: str, key: str) -> str:
    """Attention broadcasts a mask over the batch and the heads only."""
    shape = draft.shapes[mask]
    if draft.lowest_fill(mask) == LOWEST:  # ONNX Runtime's Attention takes it for minus infinity.
        mask = draft.add("Max", mask, np.array(LOWEST / 2, "f"))
    if len(shape) == 4 and 1 not in shape[2:]:
        return mask
    lengths = [draft.add("Shape", name, start=2, end=3) for name in (query, key)]
    return draft.add("Expand", mask, draft.add("Concat", ints(1, 1), *lengths, axis=0))


def _idle_masks(draft: Draft, masks: set[str]) -> set[str]:
    """Those that are zero whatever the input. Exporters write one where the model has none."""
    fixed = masks - activations(draft.model.graph)
    if not (fixed and draft.only_batch_varies):
        return set()
    return {name for name, values in draft.values(fixed).items() if not values.any()}
