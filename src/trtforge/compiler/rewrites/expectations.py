"""The mean of a distribution over bins, with which a detector's head places a box's sides."""

from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.rewrites import rewrite
from trtforge.compiler.rewrites.convolutions import pointwise_convolutions


@rewrite("expectation", order=69)
def weigh_probabilities(op: ObservedEditor) -> None:
    """Write a convolution of one filter after a softmax as a sum, which joins that one's kernel."""
    for node, matrix in pointwise_convolutions(op).items():
        if len(matrix) == 1 and op.source(node.inputs[0], "Softmax"):
            weighed = op.Mul(node.inputs[0], matrix[..., None, None])
            op.replace(node, op.plus(op.ReduceSum(weighed, [1], name=node.name), *node.inputs[2:]))
