"""Attention masks filled with a huge negative number, which 16 bits would turn into -inf."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, numpy_helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import SHAPE_READERS, consumers
from trtforge.compiler.graph.widen import FLOAT, widened
from trtforge.core.tensors import Arrays

# Softmax gives it no weight, and fp16 holds the sum of several.
FILL = -1e4
CARRIERS = {
    "Add", "Cast", "Concat", "Expand", "Identity", "Max", "Mul", "Reshape", "Slice", "Squeeze",
    "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip


def with_small_fills(
    model: ModelProto, feeds: Sequence[Arrays], libraries: Sequence[str] = ()
) -> tuple[ModelProto, list[str]]:
    """Clamp the constants that reach only a Softmax, provided that the outputs stay the same."""
    readers = consumers(model.graph)
    outputs = {output.name for output in model.graph.output}

    def ends_in_softmax(name: str) -> bool:
        return name not in outputs and all(
            node.op_type in {"Softmax", *SHAPE_READERS}
            or (node.op_type == "Attention" and name not in node.input[:3])
            or (node.op_type in CARRIERS and ends_in_softmax(node.output[0]))
            for node in readers[name]
        )

    fills = [
        tensor.name
        for tensor in model.graph.initializer
        if tensor.data_type == FLOAT
        and ends_in_softmax(tensor.name)
        and files.values(tensor).min(initial=0) < FILL
    ]
    if not fills:
        return model, []
    clamped = edit.copy(model)
    for tensor in clamped.graph.initializer:
        if tensor.name in fills:
            values = np.asarray(files.values(tensor).clip(min=FILL))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    before, after = Session(widened(model), libraries), Session(widened(clamped), libraries)
    for feed in feeds:
        expected, actual = before(feed), after(feed)
        if not all(alike(actual[name], expected[name], 1e-5) for name in expected):
            return model, []
    return clamped, fills
