"""Squeeze and excitation, in the forms for which TensorRT has good kernels."""

from trtforge.compiler.graph.observed_editor import ELEMENTWISE, ObservedEditor
from trtforge.compiler.graph.values import Node, Value, attribute, padded
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.convolutions import plain_convolutions

MOST_ROWS = 8  # A pool over more pixels at once leaves too few sums to run side by side.


@rewrite("gates", order=70)
def pool_before_means(op: ObservedEditor) -> None:
    """Pool a gate's image before its mean, since only a pool reads a convolution's layout."""
    for mean in (n for n in op.nodes("GlobalAveragePool", "ReduceMean") if _is_global(op, n)):
        image, *axes = mean.inputs
        gate = next((node for node in op.readers(image) if node.op_type == "Mul"), None)
        height = (op.fixed_sizes(image)[2:] or [0])[0]
        if gate and height > 1 and op.wants(gate):
            rows = next((n for n in range(MOST_ROWS, 1, -1) if height % n == 0), height)
            strips = op.AveragePool(image, kernel_shape=[rows, 1], strides=[rows, 1])
            op.replace(mean, op.like(mean, strips, *axes))


@rewrite("vectors", order=80)
def pixels_as_vectors(op: ObservedEditor) -> None:
    """Write a convolution on one pixel as a matmul, which starts far sooner."""
    weights = {
        node: weight[..., 0, 0].T
        for node, weight in plain_convolutions(op)
        if [*weight.shape[2:], *op.fixed_sizes(node.inputs[0])[2:]] == [1] * 4
        and not any(attribute(node, "pads", ()))
    }
    flat: dict[Value, Value] = {}  # An activation fuses with the matmul only if it is a matrix too.
    for node in op.nodes("Conv", *ELEMENTWISE):
        if node in weights:
            x = flat.get(node.inputs[0]) or op.Reshape(node.inputs[0], [0, -1])
            y = op.plus(op.MatMul(x, weights[node], name=node.name), *node.inputs[2:])
        elif node.op_type != "Conv" and set(node.inputs) <= flat.keys():
            y = op.like(node, *(flat[x] for x in node.inputs))
        else:
            continue
        if not node.outputs[0].is_graph_output():
            flat[node.outputs[0]] = y
        op.replace(node, op.Reshape(y, [0, -1, 1, 1]))


def _is_global(op: ObservedEditor, mean: Node) -> bool:
    image, given = padded(mean.inputs, 2)
    if len(op.shapes[image]) != 4 or not op.is_float(image):
        return False
    axes = op.weight(given)
    return mean.op_type != "ReduceMean" or (axes is not None and sorted(axes % 4) == [2, 3])
