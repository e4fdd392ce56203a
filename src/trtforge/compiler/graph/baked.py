"""Constants that have a batch size written into them, made to follow the batch.

The graph is run at twice its own batch size. Where a node fails, each way of scaling its constant
inputs is tried on that node alone, until one gives what two runs at the old size give.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, product

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.editor import Editor, edit_in_place, edited
from trtforge.compiler.graph.ragged import SHAPE_SETTERS
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.values import Value
from trtforge.compiler.graph.walk import activations, reads
from trtforge.compiler.graph.widen import widened
from trtforge.core.batching import Input, join
from trtforge.core.errors import GraphError, RunError
from trtforge.core.tensors import Array, Arrays

BATCH = "batch/size"
MOST_WAYS = 256
Scaling = dict[int, int]
"""For some of a node's inputs: the axis to repeat or, of a list of sizes, the entry to multiply."""


def following_the_batch(
    model: ModelProto,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    native: int,
    libraries: Sequence[str],
) -> tuple[ModelProto, list[str]] | None:
    """Return a copy that runs at other batch sizes and the nodes changed, or None on failure."""
    rows = [samples[number % len(samples)] for number in range(2 * native)]
    feeds = [join(inputs, part) for part in (rows[:native], rows[native:], rows)]
    name, axis = next((n, p.batch_axis) for n, p in inputs.items() if p.batch_axis is not None)
    changed: list[str] = []

    def measure(op: Editor) -> None:
        if BATCH not in op.by_name:
            op.Shape(x := op.by_name[name], start=axis, end=axis + 1, into=BATCH)
            op.insert_after(x)

    while True:
        try:
            Session(widened(model), libraries)(feeds[-1])
        except RunError as error:
            failed = error.node
        else:
            return (model, changed) if changed else None
        node = next((n for n in model.graph.node if n.name == failed), None)
        if node is None or node.name in changed:
            return None
        try:
            values, scaling = _search(model, node, feeds, native, libraries)
        except GraphError:
            return None
        if not scaling:
            return None
        changed.append(node.name)
        scale = partial(_scale, name=node.name, scaling=scaling, values=values, native=native)
        model = edited(model, measure, scale)


def _search(
    model: ModelProto,
    node: NodeProto,
    feeds: Sequence[Arrays],
    native: int,
    libraries: Sequence[str],
) -> tuple[Arrays, Scaling | None]:
    before, moving = widened(model), activations(model.graph)
    own = {name for each in before.graph.node for name in each.output}
    own |= {each.name for each in (*before.graph.initializer, *before.graph.input)}
    del before.graph.output[:]
    edit.add_outputs(before, (name for name in reads(node) if name in own))
    edit.prune(before.graph)
    first, second, both = map(Session(before, libraries), feeds)

    def run(values: Arrays, scaling: Scaling) -> list[Array]:
        weights = values | {BATCH: np.array([2 * native])}
        alone = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        alone.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
        alone.graph.node.append(node)
        edit.add_outputs(alone, filter(None, node.output))
        edit_in_place(alone, lambda op: _scale(op, node.name, scaling, values, native))
        return list(Session(widened(alone), libraries)({}).values())

    halves = list(zip(run(first, {}), run(second, {}), strict=True))
    fixed = {
        name: a for name, a in both.items() if name not in moving and np.array_equal(a, first[name])
    }
    for scaling in _ways(node, fixed, native):
        try:
            results = run(both, scaling)
        except GraphError:
            continue
        if all(
            any(alike(whole, np.concatenate(pair, axis)) for axis in range(pair[0].ndim))
            or alike(whole, pair[0])
            for whole, pair in zip(results, halves, strict=True)
        ):
            return both, scaling
    return both, None


def _ways(node: NodeProto, fixed: Arrays, native: int) -> Iterator[Scaling]:
    """Those that change the fewest inputs come first."""
    options: dict[int, list[int | None]] = {}
    for index, array in ((i, fixed[name]) for i, name in enumerate(node.input) if name in fixed):
        if index in SHAPE_SETTERS.get(node.op_type, ()):
            entries = [
                at for at, size in enumerate(array.ravel()) if size > 0 and size % native == 0
            ]
            options[index] = [None, *sorted(entries, key=lambda at: array.ravel()[at] != native)]
        else:
            axes = (axis for axis, size in enumerate(array.shape) if size == native)
            options[index] = [None, *(a for a in axes if (array == array.take([0], a)).all())]
    ways = (
        {index: at for index, at in zip(options, choice, strict=True) if at is not None}
        for choice in islice(product(*options.values()), 1, MOST_WAYS)
    )
    return iter(sorted(ways, key=len))


def _scale(op: Editor, name: str, scaling: Scaling, values: Arrays, native: int) -> None:
    """Fit some inputs of the node with this name to the batch size, which is the tensor `BATCH`."""
    node = op.graph.node(name)
    op.name_with(f"{name}/by_batch/")
    for index, at in scaling.items():
        x: Value = node.inputs[index]
        is_sizes = index in SHAPE_SETTERS.get(node.op_type, ())
        chosen = np.arange(values[x.name].size if is_sizes else values[x.name].ndim) == at
        factors = op.Add(op.Mul(op.by_name[BATCH], chosen.astype(int)), 1 - chosen)
        if is_sizes:
            op.set_input(node, index, op.Mul(op.Div(x, np.where(chosen, native, 1)), factors))
        else:
            op.set_input(node, index, op.Tile(op.Slice(x, [0], [1], [at]), factors))
