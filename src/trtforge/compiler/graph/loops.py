"""Loops that TensorRT does not take as they are, unrolled or rid of the lists that they fill."""

from collections.abc import Collection

import onnx_ir as ir
from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import walk
from trtforge.compiler.graph.branches import fixed_value
from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.forms import COMPARISONS
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS
from trtforge.compiler.graph.ragged import SELECTORS, reshapes_by_step, with_bodies
from trtforge.compiler.graph.values import FLOAT, Node, Value, attribute, made_by, sizes, subgraphs

MOST_UNROLLED_NODES = 5000


def loops_to_unroll(model: ModelProto) -> set[str]:
    """Return the loops around a network that keep a list, or whose step's number sets a shape.

    Either would leave the whole loop to the host, and neither is left once it is unrolled.
    """
    found = set()
    for node in (node for node in model.graph.node if node.op_type == "Loop"):
        operators = {inner.op_type for inner in with_bodies(node)}
        is_refused = reshapes_by_step(node) or any(o.startswith("Sequence") for o in operators)
        (body,) = walk.subgraphs(node)
        products = (inner.output[0] for inner in body.node if inner.op_type in MULTIPLIERS)
        selects = operators & SELECTORS or reshapes_by_step(node, products)
        if is_refused and operators & MULTIPLIERS and not selects:
            found.add(node.name)
    return found


def ending_tests(loop: NodeProto) -> list[NodeProto]:
    """Return the comparisons that decide whether a loop takes another step.

    TorchScript writes `a and b` as an If, so some lie in the branches of one.
    """
    (body,) = walk.subgraphs(loop)
    made_in_body = {name: node for node in walk.nodes(body) for name in node.output if name}
    tests, pending = [], [body.output[0].name]
    while pending:
        if (node := made_in_body.pop(name := pending.pop(), None)) is None:
            continue
        if node.op_type in COMPARISONS:
            tests.append(node)
        elif node.op_type == "If":
            at = list(node.output).index(name)
            pending += [node.input[0], *(each.output[at].name for each in walk.subgraphs(node))]
        else:
            pending += node.input
    return tests


def unroll_loops(op: Editor, names: Collection[str]) -> None:
    """Unroll each of these loops whose number of steps is fixed, unless it would grow too large."""
    for node in (node for node in op.nodes("Loop") if node.name in names):
        count, size = _fixed_count(op, node), len(list(attribute(node, "body").all_nodes()))
        if 0 < count * size <= MOST_UNROLLED_NODES:
            _unroll(op, node, count)


def _fixed_count(op: Editor, node: Node) -> int:
    """Return how many steps a loop always takes, or 0 if that varies."""
    limit, starts, body = node.inputs[0], node.inputs[1], attribute(node, "body")
    goes_on = body.outputs[0]
    while copy := made_by(goes_on, "Cast", "Identity"):
        goes_on = copy.inputs[0]
    conditions = [each for each in (starts, goes_on) if each and each is not body.inputs[1]]
    if limit is None or not all(fixed_value(op, each) for each in conditions):
        return 0
    count = fixed_value(op, limit)
    return 0 if count is None else int(count.item())


def _unroll(op: Editor, node: Node, count: int) -> None:
    op.visit(node)
    body, states = attribute(node, "body"), node.inputs[2:]
    _share_weights(op, body)
    is_vector, steps = bool(sizes(body.inputs[0])), []
    for number in range(count):
        counter = [number] if is_vector else number
        _, *results = op.inline(_copy(body, f"/step_{number}"), counter, True, *states)
        states = tuple(results[: len(states)])
        steps.append([op.Unsqueeze(each, [0]) for each in results[len(states) :]])
    op.replace(node, *states, *(op.Concat(*each, axis=0) for each in zip(*steps, strict=True)))
    op.commit()


def unroll_scans(op: Editor) -> None:
    """Unroll each Scan of a fixed length, unless it would grow too large.

    TensorRT-RTX fails to build many a Scan, and leaves the last step of others unwritten.
    """
    for node in op.nodes("Scan"):
        axes = attribute(node, "scan_input_axes", [0] * attribute(node, "num_scan_inputs"))
        shape, size = sizes(node.inputs[-1]), len(list(attribute(node, "body").all_nodes()))
        if shape and (count := shape[axes[-1]]) and count * max(1, size) <= MOST_UNROLLED_NODES:
            _unroll_scan(op, node, axes, count)


def _unroll_scan(op: Editor, node: Node, axes: list[int], count: int) -> None:
    op.visit(node)
    _share_weights(op, body := attribute(node, "body"))
    states, scanned = list(node.inputs[: -len(axes)]), node.inputs[-len(axes) :]
    backward, steps = op.attribute("scan_input_directions", [0] * len(axes)), []
    for number in range(count):
        items = [
            op.Gather(x, count - 1 - number if is_backward else number, axis=axis)
            for x, axis, is_backward in zip(scanned, axes, backward, strict=True)
        ]
        results = op.inline(_copy(body, f"/step_{number}"), *states, *items)
        states = results[: len(states)]
        steps.append(results[len(states) :])
    usual, stacks = [0] * len(steps[0]), []
    forms = op.attribute("scan_output_axes", usual), op.attribute("scan_output_directions", usual)
    for items, axis, is_backward in zip(map(list, zip(*steps, strict=True)), *forms, strict=True):
        ordered = items[::-1] if is_backward else items
        stacks.append(op.Concat(*(op.Unsqueeze(each, [axis]) for each in ordered), axis=axis))
    op.replace(node, *states, *stacks)
    op.commit()


def _share_weights(op: Editor, body: ir.Graph) -> None:
    """Move a body's weights to the main graph, where all its copies find them."""
    for graph in (body, *(inner for each in body.all_nodes() for inner in subgraphs(each))):
        for name in list(graph.initializers):
            op.graph.register_initializer(graph.initializers.pop(name))


def _copy(body: ir.Graph, suffix: str) -> ir.Graph:
    copy = body.clone(allow_outer_scope_values=True)
    for node in copy.all_nodes():
        parameters = (value for graph in subgraphs(node) for value in graph.inputs)
        named: list[Value] = [node, *node.outputs, *parameters]
        for each in named:
            each.name = each.name and each.name + suffix
    return copy


def stack_lists(op: Editor) -> None:
    """Where a loop appends to a list that is then stacked, make it stack the items itself."""
    for stack in op.nodes("ConcatFromSequence"):
        filled: Value = stack.inputs[0]
        loop, axis = made_by(filled, "Loop"), attribute(stack, "axis")
        if not (loop and attribute(stack, "new_axis") and op.only_reader(filled)):
            continue
        at, body = filled.index(), attribute(loop, "body")
        append = made_by(body.outputs[1 + at], "SequenceInsert")
        if not (append and made_by(loop.inputs[2 + at], "SequenceEmpty")):
            continue
        before, item, *position = append.inputs
        is_plain = op.readers(before) == [append] and not op.readers(append.outputs[0])
        shape = sizes(stack.outputs[0]) if sizes(item) is None else [None, *(sizes(item) or ())]
        if not is_plain or before is not body.inputs[2 + at] or any(position) or shape is None:
            continue
        body.outputs.pop(1 + at)
        body.remove(append, safe=True)
        body.inputs.pop(2 + at)
        op.visit(append)
        op.add_output(op.Identity(item), item.dtype or FLOAT, graph=body)
        op.visit(loop)
        *others, stacked = op.again(*loop.inputs[: 2 + at], *loop.inputs[3 + at :])
        order = list(range(1, len(shape)))
        order.insert(axis % len(shape), 0)
        op.replace(loop, *others[:at], stacked, *others[at:])
        op.commit()
        stacked.type = stacked.shape = None  # It has taken over those of the list.
        op.visit(stack)
        op.replace(stack, op.Transpose(stacked, perm=order))
        op.commit()
