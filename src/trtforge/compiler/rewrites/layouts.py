"""Layers that treat each pixel or token alone, in the layouts in which TensorRT fuses them."""

from functools import partial

import numpy as np
from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.graph.widen import STAYS_FP32
from trtforge.compiler.rewrites.draft import ELEMENTWISE, Draft, ints, unflatten
from trtforge.core.tensors import Array

REDUCTIONS = {"ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"}


def products_as_convolutions(draft: Draft) -> None:
    """Where a model turns the channels last and back again, do the same work with no turn.

    Each turn is a copy, and the layers on its two sides cannot fuse.
    """
    turns = draft.nodes("Transpose")
    inner = (node for node in turns if node.output[0] not in draft.outputs)
    twins = {node.output[0]: node.input[0] for node in inner if _turns(node, to_last=True)}
    for back in (node for node in turns if _turns(node, to_last=False)):
        region = _between_turns(draft, back, twins)
        if region and draft.wants(back):
            for node in region:
                twins[node.output[0]] = _channels_first(draft, node, twins)
            draft.replace(back)


def _turns(node: NodeProto, to_last: bool) -> bool:
    rank = len(order := attribute(node, "perm", []))
    wanted = [0, *range(2, rank), 1] if to_last else [0, rank - 1, *range(1, rank - 1)]
    return rank > 2 and order == wanted


def _between_turns(draft: Draft, back: NodeProto, twins: dict[str, str]) -> list[NodeProto]:
    """The nodes that reach nothing but this turn, if they all have a form with channels first."""
    region = draft.feeding(back, lambda node: _has_twin(draft, node))
    rank = len(draft.shapes[back.input[0]])
    made = {node.output[0] for node in region}
    names = {n for node in region for n in node.input if n and draft.constant(n) is None}
    same_rank = all(len(draft.shapes[name]) == rank for name in names | made)
    layers = any(node.op_type in ("LayerNormalization", "MatMul") for node in region)
    return region if same_rank and layers and names <= made | twins.keys() else []


def _has_twin(draft: Draft, node: NodeProto) -> bool:
    fixed = len(node.input) > 1 and all(draft.constant(n) is not None for n in node.input[1:])
    fixed = fixed and draft.constant(node.input[0]) is None
    if node.op_type in REDUCTIONS:
        return fixed and attribute(node, "keepdims", 1) == 1
    return node.op_type in ELEMENTWISE or (fixed and draft.by_row(node))


def _channels_first(draft: Draft, node: NodeProto, twins: dict[str, str]) -> str:
    rank = len(draft.shapes[node.output[0]])

    def turned(name: str) -> Array:
        weight = np.asarray(draft.constant(name))
        return np.moveaxis(np.array(weight, ndmin=rank), -1, 1) if weight.ndim else weight

    if node.op_type in ELEMENTWISE:
        return draft.like(node, *(twins.get(n) or (n and turned(n)) for n in node.input))
    x, weight = twins[node.input[0]], np.asarray(draft.constant(node.input[1]))
    if node.op_type in REDUCTIONS:
        return draft.like(node, x, ints(0, *range(2, rank), 1)[weight])
    if node.op_type == "MatMul":
        return draft.add("Conv", x, np.expand_dims(weight.T, [*range(2, rank)]), name=node.name)
    return _normalised(draft, node, x, *map(turned, node.input[1:]))


def _normalised(draft: Draft, node: NodeProto, x: str, *affine: Array) -> str:
    """Stage what a LayerNorm does, over the channels, with its statistics in fp32."""
    exact, axes = partial(draft.add, name=f"{STAYS_FP32}{node.name}"), ints(1)
    centred = exact("Sub", x, exact("ReduceMean", x, axes))
    variance = exact("ReduceMean", exact("Mul", centred, centred), axes)
    epsilon = np.array(attribute(node, "epsilon", 1e-5), "f")
    x = exact("Div", centred, exact("Sqrt", exact("Add", variance, epsilon)))
    for operator, weight in zip(("Mul", "Add"), affine, strict=False):
        x = draft.add(operator, x, weight, name=node.name)
    return x


def flatten_products(draft: Draft) -> None:
    """TensorRT fuses a bias and an activation into a product of at most three axes."""
    flat: dict[str, tuple[str, str]] = {}  # Each tensor as a matrix, and where its sizes come from.
    for node in draft.nodes("MatMul", *ELEMENTWISE):
        moving = [name for name in node.input if name and draft.constant(name) is None]
        if node.op_type == "MatMul":
            x, weight = node.input[0], draft.weight_shape(node.input[1])
            if len(weight) != 2 or len(draft.shapes[x]) < 4:
                continue
            flat[x] = flat.get(x) or (draft.add("Reshape", x, ints(-1, weight[0])), x)
        elif any(len(draft.weight_shape(name)) > 1 for name in node.input):
            continue
        if not moving or not set(moving) <= flat.keys() or len({flat[n][1] for n in moving}) > 1:
            continue
        result = draft.like(node, *(flat[n][0] if n in flat else n for n in node.input))
        origin = flat[moving[0]][1]
        if node.output[0] not in draft.outputs:
            flat[node.output[0]] = result, origin
        unflatten(draft, result, origin, draft.shapes[node.output[0]][-1])
        draft.replace(node)


def activate_in_convolutions(draft: Draft) -> None:
    """TensorRT's fastest kernels take GELU by tanh after a convolution, and not after a product."""
    for gelu in (n for n in draft.nodes("Gelu") if attribute(n, "approximate") == b"tanh"):
        inner, biases = gelu.input[0], []
        if (add := draft.source(inner, "Add")) and draft.is_private(inner):
            inner, *biases = sorted(add.input, key=lambda name: bool(draft.weight_shape(name)))
        product = draft.source(inner, "MatMul")
        if not (product and draft.is_private(inner)):
            continue
        x, shape = product.input[0], draft.weight_shape(product.input[1])
        if len(shape) != 2 or any(draft.weight_shape(bias) != shape[1:] for bias in biases):
            continue
        pixels, origin = _as_pixels(draft, x, shape[0])
        weight = np.asarray(draft.constant(product.input[1])).T[..., None, None]
        wide = draft.add("Conv", pixels, weight, *biases, name=product.name)
        unflatten(draft, draft.like(gelu, wide), origin, shape[1])
        draft.replace(gelu)


def _as_pixels(draft: Draft, x: str, width: int) -> tuple[str, str]:
    """Each row as an image of one pixel, and a tensor that has the rows' own axes.

    TensorRT splits a LayerNorm in two before a Reshape, so it is moved after one.
    """
    norm, as_images = draft.source(x, "LayerNormalization"), ints(-1, width, 1, 1)
    if not (norm and _has_twin(draft, norm)):
        return draft.add("Reshape", x, as_images), x
    x, *affine = norm.input
    # Spelled out, it is five times as slow where the tokens are a view of an image, as in Swin.
    if draft.source(x, "Reshape"):
        rows, epsilon = draft.add("Reshape", x, ints(-1, width)), attribute(norm, "epsilon", 1e-5)
        rows = draft.add(norm.op_type, rows, *affine, name=norm.name, epsilon=epsilon)
        return draft.add("Reshape", rows, as_images), x
    weights = (np.asarray(draft.constant(name)).reshape(-1, 1, 1) for name in affine)
    return _normalised(draft, norm, draft.add("Reshape", x, as_images), *weights), x
