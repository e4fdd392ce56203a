"""Squeeze and excitation, in the forms for which TensorRT has good kernels."""

from onnx import NodeProto

from trtforge.compiler.graph.walk import attribute
from trtforge.compiler.rewrites.convolutions import plain_convolutions
from trtforge.compiler.rewrites.draft import ELEMENTWISE, Draft, ints

MOST_ROWS = 8  # A pool over more pixels at once leaves too few sums to run side by side.


def pool_before_means(draft: Draft) -> None:
    """A pool reads the layout that a convolution writes. A mean does not, so it gets the rest."""
    for mean in (n for n in draft.nodes("GlobalAveragePool", "ReduceMean") if _is_global(draft, n)):
        image = mean.input[0]
        gate = next((node for node in draft.readers[image] if node.op_type == "Mul"), None)
        height = (draft.fixed_sizes(image)[2:] or [0])[0]
        if not (gate and height > 1 and draft.wants(gate)):
            continue
        rows = next((n for n in range(MOST_ROWS, 1, -1) if height % n == 0), height)
        strips = draft.add("AveragePool", image, kernel_shape=[rows, 1], strides=[rows, 1])
        draft.like(mean, strips, *mean.input[1:])
        draft.replace(mean)


def pixels_as_vectors(draft: Draft) -> None:
    """On one pixel a convolution is a matrix product, which starts far sooner."""
    weights = {
        node.output[0]: weight[..., 0, 0].T
        for node, weight in plain_convolutions(draft)
        if [*weight.shape[2:], *draft.fixed_sizes(node.input[0])[2:]] == [1] * 4
        and not any(attribute(node, "pads", ()))
    }
    flat: dict[str, str] = {}  # An activation fuses with the product only if it is a matrix too.
    for node in draft.nodes("Conv", *ELEMENTWISE):
        if (weight := weights.get(node.output[0])) is not None:
            x = flat.get(node.input[0]) or draft.add("Reshape", node.input[0], ints(0, -1))
            y = draft.add("MatMul", x, weight, name=node.name)
            for bias in filter(None, node.input[2:]):
                y = draft.add("Add", y, bias)
        elif node.op_type != "Conv" and set(node.input) <= flat.keys():
            y = draft.like(node, *map(flat.__getitem__, node.input))
        else:
            continue
        if node.output[0] not in draft.outputs:
            flat[node.output[0]] = y
        draft.add("Reshape", y, ints(0, -1, 1, 1))
        draft.replace(node)


def _is_global(draft: Draft, mean: NodeProto) -> bool:
    if len(draft.shapes[mean.input[0]]) != 4 or not draft.is_float(mean.input[0]):
        return False
    axes = draft.constant("".join(mean.input[1:]))
    return mean.op_type != "ReduceMean" or (axes is not None and sorted(axes % 4) == [2, 3])
