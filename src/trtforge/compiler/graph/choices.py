"""The choices that a graph makes by its floats, and the graph in which they are given instead.

Rounding can change a choice between tied scores, and with it every value that follows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.discrete_outputs import COMPARISONS, TRANSPARENT, find_origins
from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.multiply_adds import MULTIPLIERS
from trtforge.compiler.graph.values import FLOAT, Node, Value, made_by
from trtforge.compiler.graph.walk import (
    SHAPE_READERS,
    activations,
    attribute,
    consumers,
    producers,
    reads,
)
from trtforge.core.records.origin import Origin

INDEXERS = {"ArgMax", "ArgMin", "TopK"}
ROUNDERS = {"Ceil", "Floor", "Round", "Sign"}
INTEGERS = (
    TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8,
)  # fmt: skip
# More thresholds than this between the matmuls are a network's activations, and not its choices.
MOST_INNER_THRESHOLDS = 8


@dataclass(frozen=True)
class Choice:
    """One node that takes an index, compares or rounds."""

    node: str
    operator: str
    result: str
    """The tensor that holds what was chosen."""
    origin: Origin
    """Its one tensor holds the scores, and is an output of `with_given_choices`."""
    is_hidden: bool
    """Whether the result reaches an output other than as itself."""

    @property
    def given(self) -> str:
        """The name of the input that takes the result's place."""
        return f"{self.result}/given"

    @property
    def own(self) -> str:
        """The name of the output that holds what the node itself would have chosen."""
        return f"{self.result}/own"


def find_choices(model: ModelProto) -> list[Choice]:
    """Return the choices of an fp32 graph, or none if each is an output and nothing more."""
    graph, types, moving = model.graph, edit.element_types(model), activations(model.graph)
    readers, makers = consumers(graph), producers(graph)
    outputs, judged = {value.name for value in graph.output}, find_origins(model)

    def is_hidden(name: str) -> bool:
        if name in outputs and not (name in judged and judged[name].tensors):
            return True
        return any(
            node.op_type not in {*TRANSPARENT, "Not"} or is_hidden(node.output[0])
            for node in readers[name]
            if node.op_type not in SHAPE_READERS
        )

    def origin(node: NodeProto) -> Origin | None:
        if not any(name in moving and types.get(name) == FLOAT for name in node.input):
            return None
        scores = [f"{node.output[-1]}/scores"]
        if node.op_type in INDEXERS:
            axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            return Origin(kind="index", tensors=scores, axis=axis)
        if node.op_type in {*COMPARISONS, "Equal"}:
            return Origin(kind="comparison", tensors=scores)
        if node.op_type in ROUNDERS:
            return Origin(kind="rounded", tensors=scores, rounding=node.op_type)
        is_whole = node.input[0] in makers and makers[node.input[0]].op_type in ROUNDERS
        if node.op_type == "Cast" and attribute(node, "to") in INTEGERS and not is_whole:
            return Origin(kind="rounded", tensors=scores)
        return None

    found = [
        Choice(node.name, node.op_type, node.output[-1], source, is_hidden(node.output[-1]))
        for node in graph.node
        if (source := origin(node)) and (readers[node.output[-1]] or node.output[-1] in outputs)
    ]
    multiplied = _before_a_matmul(model)
    inner = [each for each in found if each.operator not in INDEXERS and each.result in multiplied]
    if len(inner) > MOST_INNER_THRESHOLDS:
        found = [each for each in found if each not in inner]
    return found if any(each.is_hidden for each in found) else []


def with_given_choices(model: ModelProto, choices: Sequence[Choice]) -> ModelProto:
    """Return an fp32 graph that takes each choice as an input, and goes on from it.

    Its further outputs are each choice's scores, and what it would have chosen by them.
    """

    def give(op: Editor) -> None:
        for choice in choices:
            result: Value = op.by_name[choice.result]
            node, kind = result.producer(), op.type_of(result)
            op.visit(node)
            given = op.add_input(choice.given, kind, [])
            given.shape = None
            op.follow(result, op.Identity(given), choice.own)
            op.add_output(result, kind)
            if node.op_type == "TopK":
                scores, values = node.inputs[0], node.outputs[0]
                picked = op.GatherElements(scores, given, axis=choice.origin.axis)
                op.follow(values, picked, f"{values.name}/own")
            is_comparison = choice.origin.kind == "comparison"
            scores = _differences(op, node, given) if is_comparison else node.inputs[0]
            op.add_output(op.Identity(scores, into=choice.origin.tensors[0]), FLOAT)

    return edited(model, give)


def _differences(op: Editor, node: Node, given: Value) -> Value:
    """Stage how far each value of a comparison is from changing.

    Two sides that are exactly equal are no close call, since one is then a copy of the other.
    Where that copy is a maximum, what counts is the gap to the runner-up.
    """
    difference, instead = op.Sub(*node.inputs), np.float32(np.inf)
    for x, other in (node.inputs, node.inputs[::-1]):
        if (maximum := made_by(other, "MaxPool", "ReduceMax")) and maximum.inputs[0] is x:
            peaks = op.Not(given) if node.op_type in ("Greater", "Less") else given
            is_rival = op.Or(peaks, op.Less(x, other))
            rivals = op.Where(is_rival, x, np.finfo(np.float32).min)
            best = op.make(maximum.op_type, rivals, *maximum.inputs[1:], **maximum.attributes)
            instead = op.Sub(x, best)
    return op.Where(op.Equal(difference, 0.0), instead, difference)


def _before_a_matmul(model: ModelProto) -> set[str]:
    found: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type in MULTIPLIERS or found.intersection(node.output):
            found.update(reads(node))
    return found
