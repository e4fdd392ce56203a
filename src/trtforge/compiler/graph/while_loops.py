"""TensorFlow's `while` loops, which pass their weights on as states and count their own steps."""

import functools

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.values import BOOL, FLOAT, INT64, Node, Value, attribute, made_by


def drop_constant_states(op: Editor) -> None:
    """Make a loop read a state that no step changes from outside, so a weight is seen as one."""
    for node in op.nodes("Loop"):
        body, initial = attribute(node, "body"), node.inputs[2:]
        pairs = enumerate(zip(body.inputs[2:], body.outputs[1:], strict=False))
        constant = [at for at, (old, new) in pairs if _original(new) is old]
        if not constant or len(constant) == len(node.outputs):
            continue
        op.visit(node)
        for at in reversed(constant):
            body.outputs.pop(1 + at)
            body.inputs.pop(2 + at).replace_all_uses_with(initial[at], replace_graph_outputs=True)
        kept = (state for at, state in enumerate(initial) if at not in constant)
        count = len(node.outputs) - len(constant)
        limit, starts = node.inputs[0], node.inputs[1] or True
        made = op.Loop(limit, starts, *kept, body=body, name=node.name, outputs=count)
        results = list(made) if count > 1 else [made]
        for at in constant:
            results.insert(at, initial[at])
        op.replace(node, *results)
        op.commit()


def count_steps(op: Editor) -> None:
    """Give a trip count to a loop that counts up to a limit. TensorRT needs one to stack steps."""
    for node in op.nodes("Loop"):
        body, (limit, starts) = attribute(node, "body"), node.inputs[:2]
        op.visit(node)
        stacks = len(node.outputs) > len(node.inputs[2:])
        if not (stacks and starts and (count := _steps(op, node, body.outputs[0]))):
            continue
        # The condition is tested after a step, so a loop that starts at all takes one.
        count = op.Mul(op.Max(count, 1), op.Cast(starts, to=INT64))
        count = count if limit is None else op.Min(count, limit)
        op.set_input(node, 0, op.Reshape(count, np.zeros(0, np.int64)))
        op.set_input(node, 1, True)
        op.add_output(op.Identity(body.inputs[1]), BOOL, rank=0, graph=body)
        body.outputs[0] = body.outputs.pop()


def _steps(op: Editor, loop: Node, condition: Value) -> Value:
    """Stage the number of steps after which `counter + 1 < limit` ends a loop, or return None."""
    body, condition = attribute(loop, "body"), _original(condition)
    if both := made_by(condition, "And"):
        counts = [_steps(op, loop, each) for each in both.inputs]
        return functools.reduce(op.Min, counts) if all(counts) else None
    if not (less := made_by(condition, "Less")):
        return None
    counter, limit = (_whole_number(each) for each in less.inputs)
    step = made_by(counter, "Add")
    if not (step and limit and op.scalar(step.inputs[1]) == 1):
        return None
    if limit.graph is body and (limit := op.weight(limit)) is None:
        return None
    for first, old, new in zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False):
        if old is _original(step.inputs[0]) and _original(new) is counter:
            return op.Sub(op.Cast(limit, to=INT64), op.Cast(first, to=INT64))
    return None


def _whole_number(value: Value) -> Value:
    """Return the integer tensor that a value is a copy or a cast of, or None."""
    value = _original(value)
    if value.dtype == FLOAT and (cast := made_by(value, "Cast")):
        value = _original(cast.inputs[0])
    return value if value.dtype and value.dtype.is_integer() else None


def _original(value: Value) -> Value:
    while node := made_by(value, "Identity"):
        value = node.inputs[0]
    return value
