"""Inputs that must stay in fp32 until a large offset has been taken away.

Readings within 1 of 100 fit fp16, whose steps there are a sixteenth. A subtraction then removes the
100 and leaves the steps. Whatever form that takes, it shows where the first matmuls read it.
"""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import (
    SHAPE_READERS,
    downstream,
    is_standard,
    producers,
    reads,
    subgraphs,
)
from trtforge.compiler.graph.widen import FLOAT
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.precisions import PRECISIONS
from trtforge.core.tensors import Array, Arrays, is_fill, norm

SUBTRACTORS = {
    "Add", "BatchNormalization", "GroupNormalization", "InstanceNormalization",
    "LayerNormalization", "MeanVarianceNormalization", "Mod", "Softmax", "Sub", "Sum",
}  # fmt: skip
# Of a precision's limit. This is about 10 times the error that rounding once leaves.
ALLOWANCE = 0.25


def offset_removers(
    model: ModelProto, feeds: Sequence[Arrays], half: str, kept: Collection[str]
) -> list[str]:
    """Return the nodes from the inputs to each subtraction that magnifies their rounding.

    The part of the graph before its first matmuls is run, in fp32 and with all but `kept` rounded.
    """
    graph, types = model.graph, edit.element_types(model)
    heavy = (
        n for n in graph.node if n.op_type in MULTIPLIERS or subgraphs(n) or not is_standard(n)
    )
    later = downstream(graph, (name for node in heavy for name in node.output if name))
    # What is looked up by an integer input, as a token's embedding is, is not the user's numbers.
    numbers = downstream(graph, (value.name for value in graph.input), {*SHAPE_READERS, "Gather"})
    numbers |= downstream(
        graph, (v.name for v in graph.input if types[v.name] == FLOAT), SHAPE_READERS
    )
    early = {name for name in numbers - later if types.get(name) == FLOAT}
    subtractors = [n for n in graph.node if n.op_type in SUBTRACTORS and n.output[0] in early]
    taken = {name for node in graph.node if later.intersection(node.output) for name in reads(node)}
    ends = sorted(taken & early & downstream(graph, (node.output[0] for node in subtractors)))
    if not ends:
        return []
    head = _head(model, ends)
    exact, rounded = Session(head), emulator(to_half(head, half, kept))
    runs = [(rounded(feed), exact(feed)) for feed in feeds]
    most = ALLOWANCE * PRECISIONS[half].relative_error
    spoiled = [name for name in ends if not _error([(a[name], e[name]) for a, e in runs]) <= most]
    before = _makers(model, spoiled)
    found = _makers(model, [node.output[0] for node in subtractors if node.name in before])
    return [node.name for node in graph.node if node.name in found]


def _head(model: ModelProto, ends: Sequence[str]) -> ModelProto:
    """The graph that makes these tensors, with none of the other weights."""
    head, names = ModelProto(ir_version=model.ir_version), _makers(model, ends)
    head.opset_import.extend(model.opset_import)
    graph, whole = head.graph, model.graph
    graph.name = "head"
    graph.node.extend(node for node in whole.node if node.name in names)
    read = {name for node in graph.node for name in node.input}
    graph.input.extend(value for value in whole.input if value.name in read)
    graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name in read)
    edit.add_outputs(head, ends)
    for value in graph.output:
        value.type.tensor_type.elem_type = FLOAT
    return head


def _makers(model: ModelProto, tensors: Sequence[str]) -> set[str]:
    made_by, found, pending = producers(model.graph), set[str](), list(tensors)
    while pending:
        if (node := made_by.get(pending.pop())) and node.name not in found:
            found.add(node.name)
            pending += node.input
    return found


def _error(pairs: Sequence[tuple[Array, Array]]) -> float:
    got, want = (
        np.concatenate([each.ravel() for each in side]) for side in zip(*pairs, strict=True)
    )
    real = ~is_fill(want)
    got, want = got[real].astype("d"), want[real].astype("d")
    return norm(got - want) / norm(want) if want.any() else 0.0
