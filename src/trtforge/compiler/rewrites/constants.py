"""What is computed from weights alone, computed once.

TensorRT does some of it on every run, and does not fuse attention whose bias is not a plain weight.
"""

import math

from trtforge.compiler.graph.normalize import RANDOM
from trtforge.compiler.graph.walk import is_standard, subgraphs
from trtforge.compiler.rewrites.draft import Draft

SMALL = 2**22  # So many values may be stored however few they are made from.
LEFT_ALONE = {*RANDOM, "Dropout", "DequantizeLinear", "QuantizeLinear"}


def fold_constants(draft: Draft) -> None:
    """Exporters leave large ones, such as a table of position biases or a weight norm."""
    graph = draft.model.graph
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    outputs, folded = draft.outputs, []
    for node in graph.node:
        inputs, name = {*node.input} - {""}, node.output[0]
        known = is_standard(node) and node.op_type not in LEFT_ALONE and not subgraphs(node)
        if not (known and inputs <= sizes.keys()) or len(node.output) > 1 or name in outputs:
            continue
        if (shape := draft.shapes.get(name)) is None:
            continue
        if math.prod(shape) <= max(SMALL, sum(sizes[each] for each in inputs)):
            sizes[name] = math.prod(shape)
            folded.append(name)
    # Integers alone are shapes and indices, which the builder works out itself.
    needed = [
        name
        for name in folded
        if draft.is_float(name) and any(n.output[0] not in sizes for n in draft.readers[name])
    ]
    for name, values in (draft.values(needed) if needed else {}).items():
        draft.make_weight(name, values)
