"""Recurrent layers, without the options that TensorRT ignores or takes only in fp32."""

from typing import Any

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.values import INT64, Value, padded, sizes

LEAST_UNITS = 8
BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@expands("GRU", "LSTM", "RNN")
def time_first(op: Editor, *inputs: Value) -> Value:
    """Transpose a batch-first recurrent layer to time first, since TensorRT ignores `layout`."""
    if not op.attribute("layout"):
        return None
    swapped = [
        op.Transpose(each, perm=[1, 0, 2]) if each and number in (0, 5, 6) else each
        for number, each in enumerate(inputs)
    ]
    count = 3 if op.node.op_type == "LSTM" else 2
    steps, *states = op.make(op.node.op_type, *swapped, outputs=count, **op.attributes("layout"))
    last = (op.Transpose(state, perm=[1, 0, 2]) for state in states)
    return op.Transpose(steps, perm=[2, 0, 1, 3]), *last


@expands("GRU", "LSTM", "RNN")
def masked_by_lengths(op: Editor, x: Value, *inputs: Value) -> Value:
    """Run each direction forwards over every step, and drop what follows a row's end.

    An LSTM's last cell state cannot be had that way.
    """
    w, r, bias, lengths, *more = padded(inputs, 7)
    has_options = any(map(op.attribute, ("layout", "activation_alpha", "activation_beta")))
    if lengths is None or has_options or op.needs_output(2):
        return None
    ways = BACKWARDS[op.attribute("direction", "forward")]
    step, last = op.Unsqueeze(op.count(x, 0), [1]), op.Sub(op.Cast(lengths, to=INT64), 1)
    inside = op.LessOrEqual(step, last)
    turned = op.Where(inside, op.Sub(last, step), step)
    steps, states = [], []
    for way, is_backwards in enumerate(ways):
        own = [_of_one_way(op, each, way) for each in (w, r, bias, None, *more)]
        while own[-1] is None:
            own.pop()
        fed = _at_steps(op, x, turned) if is_backwards else x
        y = op.make(op.node.op_type, fed, *own, **_attributes(op, way, len(ways)))
        y = op.Where(op.Unsqueeze(inside, [2]), op.Squeeze(y, [1]), 0.0)
        states.append(_at_steps(op, y, op.Unsqueeze(op.Max(last, 0), [0])))
        steps.append(op.Unsqueeze(_at_steps(op, y, turned) if is_backwards else y, [1]))
    return op.Concat(*steps, axis=1), op.Concat(*states, axis=0)


@expands("GRU")
def with_more_units(op: Editor, x: Value, *inputs: Value) -> Value:
    """Pad a small GRU with units that have no weights, so that no other unit reads them.

    At batch size 1, TensorRT-RTX's builder hangs on a few units that reset before their matmul.
    """
    w, r, bias, lengths, state = padded(inputs, 5)
    units = op.attribute("hidden_size") or (sizes(r) or [None])[-1]
    if (
        not units
        or units >= LEAST_UNITS
        or op.attribute("linear_before_reset")
        or op.attribute("layout")
    ):
        return None
    extra = LEAST_UNITS - units

    def widened(weight: Value, gates: int, *tail: int) -> Value:
        """With zeros after each gate's units. `tail` is how many to add along any further axis."""
        after = [0, 0, extra, *tail]
        if (values := op.constant(weight)) is not None:
            apart = values.reshape(len(values), gates, units, *values.shape[2:])
            wide = np.pad(apart, [(0, count) for count in after])
            return wide.reshape(len(values), -1, *wide.shape[3:])
        apart = op.Reshape(weight, [0, gates, units, *[-1] * len(tail)])
        wide = op.Pad(apart, [0] * len(after) + after)
        return op.Reshape(wide, [0, gates * LEAST_UNITS, *[-1] * len(tail)])

    state = state and op.Pad(state, [0, 0, 0, 0, 0, extra])
    given = widened(w, 3, 0), widened(r, 3, extra), bias and widened(bias, 6), lengths, state
    attributes = op.attributes() | {"hidden_size": LEAST_UNITS}
    results = op.GRU(x, *given, outputs=2, **attributes)
    return tuple(op.Slice(each, [0], [units], [-1]) for each in results)


def _of_one_way(op: Editor, both: Value, way: int) -> Value:
    if (weight := op.constant(both)) is not None:
        return weight[way : way + 1]
    return both and op.Slice(both, [way], [way + 1], [0])


def _attributes(op: Editor, way: int, ways: int) -> dict[str, Any]:
    functions = list(op.attribute("activations", []))
    each = len(functions) // ways
    own = functions[way * each :][:each] or None
    return op.attributes("direction", "activations") | {"activations": own}


def _at_steps(op: Editor, x: Value, at: Value) -> Value:
    """Each row at steps of its own."""
    shape = op.Concat([1, 1], op.size(x, 2), axis=0)
    return op.GatherElements(x, op.Expand(op.Unsqueeze(at, [2]), shape), axis=0)
