"""Lists of tensors whose length is known, replaced by the tensors that they hold."""

import functools
from collections.abc import Callable

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.values import Value, made_by, padded, sizes

Items = list[Callable[[], Value]]
"""Each makes its tensor only if it is asked for."""
EDITS = ("SequenceErase", "SequenceInsert")


def _items(op: Editor, sequence: Value) -> Items | None:
    edits = []
    while edit := made_by(sequence, *EDITS, "Identity"):
        edits += [edit] * (edit.op_type in EDITS)
        sequence = edit.inputs[0]
    if first := made_by(sequence, "SequenceConstruct", "SequenceEmpty"):
        items: Items | None = [functools.partial(op.tensor, each) for each in first.inputs]
    else:
        split = made_by(sequence, "SplitToSequence")
        items = split and _pieces(op, split)
    for edit in reversed(edits):
        inserts = edit.op_type == "SequenceInsert"
        given = padded(edit.inputs, 3)[1 + inserts]
        if items is None or (given and op.constant(given) is None):
            return None
        at = np.asarray(op.constant(given)).item() if given else len(items) - (not inserts)
        if inserts:
            items.insert(at, functools.partial(op.tensor, edit.inputs[1]))
        else:
            del items[at]
    return items


def _pieces(op: Editor, split: Value) -> Items | None:
    (x, given), axis = padded(split.inputs, 2), split.attributes.get_int("axis", 0)
    lengths, shape = op.constant(given or 1), sizes(x)
    size = shape[axis] if shape else None
    if lengths is None or not (lengths.ndim or size):
        return None
    if given is None and not split.attributes.get_int("keepdims", 1):
        return [functools.partial(op.Gather, x, n, axis=axis) for n in range(size or 0)]
    if not lengths.ndim:
        lengths = np.full(-(-(size or 0) // lengths.item()), lengths)
    ends = np.cumsum(lengths).tolist()
    spans = zip([0, *ends], ends, strict=False)
    return [functools.partial(op.Slice, x, [start], [end], [axis]) for start, end in spans]


@expands("SequenceAt")
def item(op: Editor, sequence: Value, position: Value) -> Value:
    """Take one tensor of a list. A slice of a tensor can be had even if the length varies."""
    at, items = op.constant(position), _items(op, sequence)
    if items and at is not None:
        return items[at.item()]()
    split = made_by(sequence, "SplitToSequence")
    if split and len(split.inputs) == 1:
        axis, keeps = split.attributes.get_int("axis", 0), split.attributes.get_int("keepdims", 1)
        return op.Gather(split.inputs[0], op.Reshape(position, np.ones(keeps, int)), axis=axis)
    return None


@expands("SequenceLength")
def length(op: Editor, sequence: Value) -> Value:
    """Write the length of a list as a constant."""
    items = _items(op, sequence)
    return None if items is None else len(items)


@expands("ConcatFromSequence")
def joined(op: Editor, sequence: Value) -> Value:
    """Join a list with a Concat, along a new axis or an old one."""
    if not (items := _items(op, sequence)):
        return None
    axis, is_new = op.attribute("axis"), op.attribute("new_axis")
    return op.Concat(*(op.Unsqueeze(i(), [axis]) if is_new else i() for i in items), axis=axis)


@expands("OptionalGetElement", "OptionalHasElement")
def optional(op: Editor, maybe: Value = None) -> Value:
    """Resolve an optional that is known to be there, or to be absent."""
    if wrapper := made_by(maybe, "Optional"):
        maybe = padded(wrapper.inputs, 1)[0]
    elif maybe is not None and type(maybe.type).__name__ != "TensorType":
        return None
    return maybe if op.node.op_type == "OptionalGetElement" else np.bool_(maybe is not None)
