"""Random operators as inputs, so that the reference and an engine can be given the same numbers."""

import math
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.apply import expanded
from trtforge.compiler.graph.normalize import RANDOM, at_a_recent_opset, tidied
from trtforge.compiler.graph.values import FLOAT, INT32, INT64, Value, sizes
from trtforge.core.batching import Noise

# For a tensor of unknown size. It is prime, so that where it repeats it lines up with no axis.
MOST_DRAWN = 262_139


def with_noise_inputs(model: ModelProto) -> tuple[ModelProto, dict[str, Noise], list[str]]:
    """Return a graph that takes its random numbers as inputs, the kind of each, and notes.

    A new input has a row for each sample.
    """
    if not any(node.op_type in RANDOM for node in model.graph.node):
        return model, {}, []
    kinds: dict[str, Noise] = {}
    notes: list[str] = []

    def drawn(op: Editor, like: Value = None) -> Value:
        if op.node.graph is not op.graph:  # A loop would need new numbers on every turn.
            return None
        name, operator = f"noise_{len(kinds)}", op.node.op_type
        while any(each.name == name for each in op.graph.inputs):
            name += "_"
        kinds[name] = "normal" if "Normal" in operator else "uniform"
        noise = _noise(op, name, like)
        notes.append(
            f'Node "{op.node.name}" draws random numbers, and now takes them from the input '
            f'"{name}", which trtforge.Engine fills from a seed.'
        )
        if op.graph.inputs[-1].shape[1] == MOST_DRAWN:  # type: ignore[index]
            notes[-1] += f" They repeat after {MOST_DRAWN:,} values in one sample."
        return _distributed(op, noise, like)

    registry: Any = {("", operator): [drawn] for operator in RANDOM}
    return expanded(at_a_recent_opset(model)[0], registry, tidied)[0], kinds, notes


def _noise(op: Editor, name: str, like: Value) -> Value:
    """The new input, in the shape that the node gives."""
    first = (op.graph.inputs[0].shape or [None])[0]
    given, own = op.attribute("shape"), op.node.outputs[0]
    known = sizes(own) or [None]
    is_named = "batch" in str(first).lower() or None not in (sizes(op.graph.inputs[0]) or [])[1:]
    # A shape that was written for one sample then serves each of a batch.
    by_sample = (
        known[0] == 1 == first if given else is_named and own.shape and own.shape[0] == first
    )
    each = known[1:] if by_sample else known
    count = MOST_DRAWN if None in each else math.prod(size or 1 for size in each)
    source = op.add_input(name, FLOAT, ["batch", count])
    if by_sample and None not in each:
        return op.Reshape(source, np.array([-1, *each]))
    if op.node.op_type == "Multinomial":
        shape = op.Concat(op.size(like, 0), [op.attribute("sample_size", 1)], axis=0)
    else:
        shape = op.Shape(like) if like else op.tensor(np.array(given, np.int64))
    total, rows = op.ReduceProd(shape, keepdims=1), op.size(source, 0)
    in_a_row = op.Squeeze(op.Div(op.Sub(op.Add(total, rows), 1), rows))
    taken = op.Gather(source, op.Mod(op.Range(0, in_a_row, 1), count), axis=1)
    return op.Reshape(op.Slice(op.Reshape(taken, [-1]), [0], total), shape)


def _distributed(op: Editor, noise: Value, like: Value) -> Value:
    operator = op.node.op_type
    kind = op.attribute("dtype", like.dtype if like and like.dtype else TensorProto.FLOAT)
    if operator == "Multinomial":
        bounds = op.Unsqueeze(op.CumSum(op.Softmax(op.Cast(like, to=FLOAT)), 1), [1])
        passed = op.Less(op.Slice(bounds, [0], [-1], [2]), op.Unsqueeze(noise, [2]))
        picks = op.ReduceSum(op.Cast(passed, to=INT64), [2], keepdims=0)
        return op.Cast(picks, to=op.attribute("dtype", INT32))
    if operator == "Bernoulli":
        return op.Cast(op.Less(noise, op.Cast(like, to=FLOAT)), to=kind)
    low = op.attribute("mean" if "Normal" in operator else "low", 0.0)
    width = op.attribute("scale", 1.0) if "Normal" in operator else op.attribute("high", 1.0) - low
    return op.Cast(op.Add(op.Mul(noise, width), low), to=kind)
