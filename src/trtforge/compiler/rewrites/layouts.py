"""Layers that treat each pixel or token alone, in the layouts in which TensorRT fuses them."""

from functools import partial

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.observed_editor import ELEMENTWISE, ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute
from trtforge.compiler.graph.widen import STAYS_FP32
from trtforge.compiler.rewrites import rewrite
from trtforge.core.tensors import Array

REDUCTIONS = {"ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"}


@rewrite("pointwise", order=50, size_sensitive=True)
def matmuls_as_convolutions(op: ObservedEditor) -> None:
    """Where a model transposes to channels last and back again, do the work with channels first.

    Each Transpose is a copy, and the layers on its two sides cannot fuse.
    """
    transposes = op.nodes("Transpose")
    inner = (node for node in transposes if not node.outputs[0].is_graph_output())
    twins = {node.outputs[0]: node.inputs[0] for node in inner if _moves_channels(node, last=True)}
    for back in (node for node in transposes if _moves_channels(node, last=False)):
        region = _between_transposes(op, back, twins)
        if region and op.wants(back):
            for node in region:
                twins[node.outputs[0]] = _channels_first(op, node, twins)
            op.replace(back, twins[region[-1].outputs[0]])


def _moves_channels(node: Node, last: bool) -> bool:
    rank = len(order := attribute(node, "perm", []))
    wanted = [0, *range(2, rank), 1] if last else [0, rank - 1, *range(1, rank - 1)]
    return rank > 2 and order == wanted


def _between_transposes(op: ObservedEditor, back: Node, twins: dict[Value, Value]) -> list[Node]:
    """Return the nodes that reach nothing but `back`, if all have a form with channels first."""
    region = op.feeding(back, lambda node: _has_twin(op, node))
    rank = len(op.shapes[back.inputs[0]])
    made = {node.outputs[0] for node in region}
    read = {x for node in region for x in _activations(node)}
    same_rank = all(len(op.shapes[x]) == rank for x in read | made)
    layers = any(node.op_type in ("LayerNormalization", "MatMul") for node in region)
    return region if same_rank and layers and read <= made | twins.keys() else []


def _activations(node: Node) -> list[Value]:
    return [x for x in node.inputs if x and not x.is_initializer()]


def _has_twin(op: ObservedEditor, node: Node) -> bool:
    fixed = len(node.inputs) > 1 and all(node.inputs) and _activations(node) == [node.inputs[0]]
    if node.op_type in REDUCTIONS:
        return fixed and attribute(node, "keepdims", 1) == 1
    return node.op_type in ELEMENTWISE or (fixed and op.by_row(node))


def _channels_first(op: ObservedEditor, node: Node, twins: dict[Value, Value]) -> Value:
    rank = len(op.shapes[node.outputs[0]])

    def transposed(value: Value) -> Array:
        weight = np.asarray(op.weight(value))
        return np.moveaxis(np.array(weight, ndmin=rank), -1, 1) if weight.ndim else weight

    if node.op_type in ELEMENTWISE:
        return op.like(node, *(twins.get(x) or (x and transposed(x)) for x in node.inputs))
    x, weight = twins[node.inputs[0]], np.asarray(op.weight(node.inputs[1]))
    if node.op_type in REDUCTIONS:
        return op.like(node, x, np.array([0, *range(2, rank), 1])[weight])
    if node.op_type == "MatMul":
        return op.Conv(x, np.expand_dims(weight.T, [*range(2, rank)]), name=node.name)
    return normalised(op, node, x, *map(transposed, node.inputs[1:]))


def normalised(op: Editor, node: Node, x: Value, *affine: Array) -> Value:
    """Stage what a LayerNorm does, over the channels, with its statistics in fp32."""
    exact = partial(op.make, name=f"{STAYS_FP32}{node.name}")
    centred = exact("Sub", x, exact("ReduceMean", x, [1]))
    variance = exact("ReduceMean", exact("Mul", centred, centred), [1])
    guarded = exact("Add", variance, attribute(node, "epsilon", 1e-5))
    x = exact("Div", centred, exact("Sqrt", guarded))
    for operator, weight in zip(("Mul", "Add"), affine, strict=False):
        x = op.make(operator, x, weight, name=node.name)
    return x


@rewrite("rows", order=230, size_sensitive=True)
def flatten_matmuls(op: ObservedEditor) -> None:
    """Flatten a matmul of over three axes, so that TensorRT fuses its bias and its activation."""
    flat: dict[Value, tuple[Value, Value]] = {}  # Each as a matrix, and where its sizes come from.
    for node in op.nodes("MatMul", *ELEMENTWISE):
        moving, y = _activations(node), node.outputs[0]
        if node.op_type == "MatMul":
            x, weight = node.inputs[0], op.weight_shape(node.inputs[1])
            if len(weight) != 2 or len(op.shapes[x]) < 4:
                continue
            flat[x] = flat.get(x) or (op.Reshape(x, [-1, weight[0]]), x)
        elif any(len(op.weight_shape(x)) > 1 for x in node.inputs):
            continue
        if not moving or not set(moving) <= flat.keys() or len({flat[x][1] for x in moving}) > 1:
            continue
        result = op.like(node, *(flat[x][0] if x in flat else x for x in node.inputs))
        origin = flat[moving[0]][1]
        if not y.is_graph_output():
            flat[y] = result, origin
        op.replace(node, op.unflatten(result, origin, op.shapes[y][-1]))


@rewrite("feedforward", order=240)
def activate_in_convolutions(op: ObservedEditor) -> None:
    """Write a matmul before GELU by tanh as a convolution, whose fastest kernels include GELU."""
    for gelu in (n for n in op.nodes("Gelu") if attribute(n, "approximate") == "tanh"):
        inner, biases = gelu.inputs[0], list[Value]()
        if (add := op.source(inner, "Add")) and op.only_reader(inner):
            inner, *biases = sorted(add.inputs, key=lambda x: bool(op.weight_shape(x)))
        matmul = op.source(inner, "MatMul")
        if not (matmul and op.only_reader(inner)):
            continue
        x, shape = matmul.inputs[0], op.weight_shape(matmul.inputs[1])
        if len(shape) != 2 or any(op.weight_shape(bias) != shape[1:] for bias in biases):
            continue
        pixels, origin = _as_pixels(op, x, shape[0])
        weight = np.asarray(op.weight(matmul.inputs[1])).T[..., None, None]
        wide = op.Conv(pixels, weight, *biases, name=matmul.name)
        op.replace(gelu, op.unflatten(op.like(gelu, wide), origin, shape[1]))


def _as_pixels(op: ObservedEditor, x: Value, width: int) -> tuple[Value, Value]:
    """Return each row as an image of one pixel, and a tensor that has the rows' own axes.

    TensorRT splits a LayerNorm in two before a Reshape, so it is moved after one.
    """
    norm, as_images = op.source(x, "LayerNormalization"), [-1, width, 1, 1]
    if not (norm and _has_twin(op, norm)):
        return op.Reshape(x, as_images), x
    x, *affine = norm.inputs
    # Spelled out, it is five times as slow where the tokens are a view of an image, as in Swin.
    if op.source(x, "Reshape"):
        rows, epsilon = op.Reshape(x, [-1, width]), attribute(norm, "epsilon", 1e-5)
        rows = op.LayerNormalization(rows, *affine, name=norm.name, epsilon=epsilon)
        return op.Reshape(rows, as_images), x
    weights = (np.asarray(op.weight(each)).reshape(-1, 1, 1) for each in affine)
    return normalised(op, norm, op.Reshape(x, as_images), *weights), x
