"""What is computed from weights alone, computed once.

TensorRT does some of it on every run, and does not fuse attention whose bias is not a plain weight.
"""

import math

from trtforge.compiler.graph.normalize import RANDOM
from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.values import subgraphs
from trtforge.compiler.rewrites import rewrite

SMALL = 2**22  # So many values may be stored however few they are made from.
LEFT_ALONE = {*RANDOM, "Dropout", "DequantizeLinear", "QuantizeLinear"}


@rewrite("constants", order=10)
def fold_constants(op: ObservedEditor) -> None:
    """Store what is computed from weights alone, such as position biases or a weight norm."""
    sizes = {x: math.prod(op.weight_shape(x)) for x in op.graph.initializers.values()}
    folded = []
    for node in op.nodes():
        inputs, y = {*filter(None, node.inputs)}, node.outputs[0]
        known = not node.domain and node.op_type not in LEFT_ALONE and not subgraphs(node)
        if not (known and inputs <= sizes.keys()) or len(node.outputs) > 1 or y.is_graph_output():
            continue
        most = max(SMALL, sum(sizes[x] for x in inputs))
        if y in op.shapes and math.prod(op.shapes[y]) <= most:
            sizes[y] = math.prod(op.shapes[y])
            folded.append(y)
    # Integers alone are shapes and indices, which the builder works out itself.
    floats = filter(op.is_float, folded)
    needed = (y for y in floats if any(node.outputs[0] not in sizes for node in op.readers(y)))
    for y, values in op.evaluate(needed).items():
        op.replace(y.producer(), values)
