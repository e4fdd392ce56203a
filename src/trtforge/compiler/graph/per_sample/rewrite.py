"""Rewriting a whole graph, node by node."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from onnx import ModelProto, NodeProto, TensorProto

from trtforge.compiler.graph import conversions, edit
from trtforge.compiler.graph.branches import compute_both_branches
from trtforge.compiler.graph.editor import Editor, edit_in_place, edited
from trtforge.compiler.graph.loops import ending_tests
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.graph.per_sample.batch import Batch, Forms, Sizes
from trtforge.compiler.graph.per_sample.copies import in_a_loop
from trtforge.compiler.graph.per_sample.rules import (
    ELEMENTWISE,
    ON_IMAGES,
    REDUCTIONS,
    RULES,
    measure_one,
)
from trtforge.compiler.graph.ragged import trace_flow, with_bodies
from trtforge.compiler.graph.values import Node, Value, readers_within
from trtforge.compiler.graph.walk import (
    SHAPE_READERS,
    consumers,
    downstream,
    graphs,
    reads,
    subgraphs,
)
from trtforge.core.batching import Input
from trtforge.core.errors import GraphError, listed
from trtforge.core.tensors import Arrays

SAFE_IN_A_BRANCH = {*ELEMENTWISE, *ON_IMAGES, "Clip", "Gemm", "MatMul"}


def may_mix_unseen(model: ModelProto, inputs: Mapping[str, Input]) -> bool:
    """Return whether a graph for one sample could mix a batch's samples and yet pass a trial.

    A choice or a maximum for the whole batch may agree with each sample's own by chance, and a
    branch that the trial does not take may hold anything.
    """
    varying = _varying(model, inputs)

    def could_mix(node: NodeProto) -> bool:
        if node.op_type == "If":
            inner = {each.op_type for each in with_bodies(node)[1:]}
            return node.input[0] in varying or not inner <= SAFE_IN_A_BRANCH
        if node.op_type == "Loop":
            return _sample_ends(node, varying)
        return node.op_type in REDUCTIONS and not any(node.input[1:])

    return any(could_mix(n) for n in model.graph.node if varying.intersection(reads(n)))


def mixes_only_at_times(model: ModelProto, inputs: Mapping[str, Input]) -> bool:
    """Return whether a graph that runs batches would mix their samples on some data and not all.

    An If on the samples' values does, and a loop that a test of their floats ends. So does a floor
    that is set by the maximum over all axes, as in a spectrogram in decibels. No trial can show
    that such a graph is safe.
    """
    varying, readers = _varying(model, inputs), consumers(model.graph)

    def is_a_bound(name: str) -> bool:
        return any(
            name in node.input[1:]
            if node.op_type == "Clip"
            else node.op_type in ("Max", "Min")
            or (len(varying.intersection(node.input)) == 1 and is_a_bound(node.output[0]))
            for node in readers[name]
            if node.op_type in {*ELEMENTWISE, "Clip"}
        )

    loops = (node for node in model.graph.node if node.op_type == "Loop")
    if any(_floats_end(model, loop, varying) for loop in loops):
        return True
    return any(
        node.op_type == "If" or (not any(node.input[1:]) and is_a_bound(node.output[0]))
        for node in model.graph.node
        if node.op_type in ("If", "ReduceMax", "ReduceMin") and node.input[0] in varying
    )


def _floats_end(model: ModelProto, loop: NodeProto, varying: set[str]) -> bool:
    """Return whether a comparison of the samples' floats may end a loop, as convergence does."""
    if not (varying.intersection(reads(loop)) and (tests := ending_tests(loop))):
        return False
    (body,), types = subgraphs(loop), edit.element_types(model)
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    # A counter is left out, though TensorFlow may compare it as a float.
    decided = varying | {value.name for value in body.input[2:] if types[value.name] in floats}
    for graph in graphs(body):
        decided = downstream(graph, decided, SHAPE_READERS)
    return any(name in decided and types.get(name) in floats for t in tests for name in t.input)


def _sample_ends(loop: NodeProto, varying: set[str]) -> bool:
    """Return whether a sample may decide how many steps a loop takes."""
    (body,) = subgraphs(loop)
    decided = downstream(body, varying | {value.name for value in body.input[2:]}, SHAPE_READERS)
    return bool(varying.intersection(loop.input[:2])) or body.output[0].name in decided


def for_a_batch(
    model: ModelProto, inputs: Mapping[str, Input], sample: Arrays, libraries: Sequence[str]
) -> Iterator[tuple[ModelProto, list[str]]]:
    """Yield graphs that give each sample of a batch what `model` gives it alone, with notes.

    The faster comes first. There is none where the data decides a shape.
    """
    if trace_flow(model).selectors:
        return
    selecting, branches = _with_both_branches(model, inputs)
    for start in [selecting, model] if branches else [model]:
        with contextlib.suppress(GraphError):  # A branch may fail on samples that do not take it.
            seen = Observed(start, sample, libraries)
            if not _has_steady_shapes(seen, inputs, branches):
                return
            op = Editor(start).run(partial(_rewrite, inputs=inputs, shapes=_shapes(seen, inputs)))
            notes = ["The graph was written for one sample, and now takes a batch.", *op.notes]
            if start is not model:
                notes.append(
                    f"Both branches of {listed(branches)} run, and each sample takes its own."
                )
            batched = tidied(op.finish())
            edit_in_place(batched, conversions.give_subgraphs_weights)
            yield batched, notes


def _varying(model: ModelProto, inputs: Mapping[str, Input]) -> set[str]:
    batched = (name for name, port in inputs.items() if port.batch_axis is not None)
    return downstream(model.graph, batched, SHAPE_READERS)


def _with_both_branches(
    model: ModelProto, inputs: Mapping[str, Input]
) -> tuple[ModelProto, list[str]]:
    """Turn each If that a sample decides into a Where, unless it guards a loop. Name those."""
    done: list[str] = []
    while True:
        varying = _varying(model, inputs)
        names = [
            node.name
            for node in model.graph.node
            if node.op_type == "If" and node.input[0] in varying
            if all(inner.op_type != "Loop" for inner in with_bodies(node))
        ]
        if not names:
            return model, done
        model = tidied(edited(model, *(partial(compute_both_branches, name=n) for n in names)))
        done += names


def _has_steady_shapes(seen: Observed, inputs: Mapping[str, Input], branches: list[str]) -> bool:
    """Return whether all that differs by sample is a tensor, with one shape for every sample."""
    graph, varying = seen.model.graph, _varying(seen.model, inputs)
    for node in (node for node in graph.node if varying.intersection(reads(node))):
        if not seen.shapes.keys() >= {*filter(None, [*node.input, *node.output])}:
            return False
        is_selection = node.op_type == "Where" and node.name.rpartition("/")[0] in branches
        if is_selection and seen.shapes[node.input[1]] != seen.shapes[node.input[2]]:
            return False
        stacks_steps = node.op_type == "Loop" and len(node.output) > len(node.input[2:])
        if stacks_steps and _sample_ends(node, varying):
            return False
    return True


def _shapes(seen: Observed, inputs: Mapping[str, Input]) -> dict[str, Sizes]:
    """Where the inputs' sizes vary, a run shows only ranks, and sizes come from inference."""
    if all(port.min_shape == port.max_shape for port in inputs.values()):
        return {name: list(shape) for name, shape in seen.shapes.items()}
    shapes: dict[str, Sizes] = {}
    for name, shape in seen.shapes.items():
        dims = seen.inferred[name].type.tensor_type.shape.dim
        inferred: Sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]
        shapes[name] = inferred if len(dims) == len(shape) else [None] * len(shape)
    return shapes


def _rewrite(op: Editor, inputs: Mapping[str, Input], shapes: Mapping[str, Sizes]) -> None:
    axes = {name: port.batch_axis for name, port in inputs.items() if port.batch_axis is not None}
    nodes, first = op.nodes(), op.by_name[next(iter(axes))]
    op.name_with("batch/")
    batch = Batch(op, shapes, op.size(first, next(iter(axes.values()))))
    for name, axis in axes.items():
        x, others = op.by_name[name], [n for n in range(len(shapes[name])) if n != axis]
        if axis:
            turned = op.Transpose(x, perm=[axis, *others])
            batch.forms[name] = Forms(stacked=op.Unsqueeze(turned, [axis + 1]))
        else:
            batch.forms[name] = Forms(joined=x)
    op.insert_after(first)
    looped = [node.name or "" for node in nodes if _rewrite_node(batch, node)]
    if looped:
        op.notes.append(f"Each sample has its own run of {listed(looped)}.")
    for output in [output for output in op.graph.outputs if batch.varies(output)]:
        shape = batch.shape(output)
        # A state comes back along the axis on which it went in.
        states = (axis for name, axis in axes.items() if shapes[name] == shape)
        axis = next(states, shape.index(1) if 1 in shape else 0)
        op.name_with(f"{output.name}/by_sample/")
        op.replace_output(output, op.Identity(_along(batch, output, axis)))


def _rewrite_node(batch: Batch, node: Node) -> bool:
    """Make a node take the batch, and return whether it must run once for each sample."""
    op = batch.op
    if not batch.varies(*(reader.inputs[index] for reader, index in readers_within(node))):
        return False
    op.visit(node)
    if node.op_type in SHAPE_READERS:
        op.replace(node, *measure_one(batch, *node.inputs))
        op.commit()
        return False
    names = [output.name or "" for output in node.outputs]
    rule = None if node.domain else RULES.get(node.op_type)
    at_once = rule(batch, *node.inputs) if rule else None
    results = at_once or in_a_loop(batch, node)
    op.replace(node, *(forms.joined or forms.stacked for forms in results))
    op.commit()
    batch.forms |= dict(zip(names, results, strict=True))
    return at_once is None


def _along(batch: Batch, value: Value, axis: int) -> Value:
    """Return a tensor with the samples along one of its own axes, as an output has them."""
    op, rank = batch.op, batch.rank(value)
    if not rank:  # It stays a scalar at batch size 1.
        return op.Squeeze(batch.stacked(value))
    if not axis:
        return batch.joined(value)
    order = [*range(1, axis + 1), 0, *range(axis + 1, rank)]
    return op.Transpose(op.Squeeze(batch.stacked(value), [axis + 1]), perm=order)
