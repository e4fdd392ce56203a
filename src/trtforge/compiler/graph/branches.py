"""Taking nodes out of the branches of an If."""

import math

import numpy as np

from trtforge.compiler.graph.editor import MOST_FOLDED, Editor
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS
from trtforge.compiler.graph.values import BOOL, Node, Value, attribute, sizes, subgraphs
from trtforge.core.tensors import Array

# These move the entries of a list of sizes, so they may pass over one that is not known.
MOVERS = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
UNKNOWN = np.iinfo(np.int64).min + 7


def take_fixed_branches(op: Editor) -> None:
    """Put the branch in place of each If whose condition follows from constants and fixed sizes.

    PyTorch writes such an If for each `squeeze`. The editor must know the inferred shapes.
    """
    for node in op.nodes("If", nested=True):
        condition = fixed_value(op, node.inputs[0])
        if condition is not None and condition.size == 1:
            _take(op, node, condition.item())


def take_branch(op: Editor, name: str, condition: bool) -> None:
    """Put the branch that a condition selects in place of the If of this name."""
    _take(op, op.graph.node(name), condition)


def _take(op: Editor, node: Node, condition: bool) -> None:
    op.visit(node)
    op.replace(node, *op.inline(attribute(node, "then_branch" if condition else "else_branch")))
    op.commit()


def fixed_value(op: Editor, value: Value) -> Array | None:
    """Return what a small tensor holds in every run, if constants and fixed sizes decide that."""
    array = _partly_known(op, value, {})
    return None if array is None or _has_unknown(array) else array


def _has_unknown(array: Array) -> bool:
    return array.dtype == np.int64 and bool((array == UNKNOWN).any())


def _partly_known(op: Editor, value: Value, known: dict[Value, Array | None]) -> Array | None:
    """Return a small tensor's values, with `UNKNOWN` for a size that varies."""
    if value not in known:
        if value.const_value is not None:
            is_small = math.prod(op.weight_shape(value)) <= MOST_FOLDED
            known[value] = op.weight(value) if is_small else None
        else:
            known[value] = _computed(op, value, known) if value.producer() else None
    return known[value]


def _computed(op: Editor, value: Value, known: dict[Value, Array | None]) -> Array | None:
    node: Node = value.producer()
    if node.domain or subgraphs(node) or node.op_type.startswith("Random"):
        return None
    if node.op_type in ("Shape", "Size"):
        if (shape := sizes(node.inputs[0])) is None:
            return None
        lengths = np.array([UNKNOWN if size is None else size for size in shape], np.int64)
        if node.op_type == "Size":
            return None if None in shape else lengths.prod()
        return lengths[attribute(node, "start", 0) : attribute(node, "end")]
    feed = {}
    for index, each in enumerate(node.inputs):
        if each is None:
            continue
        # Floats are not followed, so this never walks back through a whole network.
        if each.const_value is None and each.dtype and each.dtype.is_floating_point():
            return None
        if (array := _partly_known(op, each, known)) is None:
            return None
        is_moved = node.op_type in MOVERS and (index == 0 or node.op_type == "Concat")
        if not is_moved and _has_unknown(array):
            return None
        feed[each.name] = array
    return op.computed(value, feed)


def compute_before(op: Editor, name: str, condition: bool) -> None:
    """Move the branch that a condition selects in front of its If, if it holds a network."""
    op.visit(node := op.graph.node(name))
    branch = attribute(node, "then_branch" if condition else "else_branch")
    kinds = [op.type_of(result) for result in branch.outputs]
    if all(kinds) and any(inner.op_type in MULTIPLIERS for inner in branch.all_nodes()):
        results = op.inline(branch)
        op.set_input(node, 0, node.inputs[0])  # This gives the staged nodes their position.
        for result, kind in zip(results, kinds, strict=True):
            op.add_output(op.Identity(result), kind, graph=branch)


def compute_both_branches(op: Editor, name: str) -> None:
    """Replace the If of this name by both of its branches, and a Where for each result."""
    op.visit(node := op.graph.node(name))
    condition = op.Reshape(node.inputs[0], np.zeros(0, np.int64))
    first, second = (op.inline(attribute(node, key)) for key in ("then_branch", "else_branch"))
    op.replace(node, *(_chosen(op, condition, *pair) for pair in zip(first, second, strict=True)))


def _chosen(op: Editor, condition: Value, first: Value, second: Value) -> Value:
    if op.type_of(first) == BOOL:  # ONNX Runtime has no Where for truth values.
        return op.Or(op.And(condition, first), op.And(op.Not(condition), second))
    return op.Where(condition, first, second)
