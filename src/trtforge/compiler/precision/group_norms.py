"""Group norms for which TensorRT has no right kernel, and which are therefore spelled out.

TensorRT-RTX 1.6 has a kernel for a group norm with its channels last, as beside a convolution. At
fp32 as at fp16 it adds 1e-5 to the variance, whatever the graph says. It is also the fast way to
compute one, so a norm is left to it where its variances are too large for the difference to show.

A norm that reads an input of the engine gets another kernel, which does not load on Hopper cards.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from trtforge.compiler.graph import spellings
from trtforge.compiler.graph.editor import Editor, edit_in_place
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import attribute, graphs
from trtforge.compiler.graph.widen import FLOAT, widened
from trtforge.core.errors import RunError
from trtforge.core.tensors import Arrays, is_float

KERNELS_EPSILON = 1e-5  # It is ONNX's default too.
ALLOWANCE = 0.05  # Of a precision's limit. At fp16 this is the most that rounding once leaves.


def epsilon_errors(
    model: ModelProto, feeds: Iterable[Arrays], libraries: Sequence[str] = ()
) -> dict[str, float]:
    """Return the share by which the kernel would scale a group wrongly, at most, for each norm.

    A blank input, such as silence, has the least variance, and calibration samples seldom include
    one, so one is tried too. A norm is left out if it is in a subgraph or could not be measured.
    """
    epsilons = {node.name: _epsilon(node) for node in _with_other_epsilons(model.graph)}
    if not epsilons:
        return {}

    def watch(op: Editor) -> None:
        # ONNX Runtime works towards the last node first, and holds a tensor until it is measured.
        for node in (node for node in reversed(op.nodes()) if node.name in epsilons):
            op.visit(node)
            _, variances = spellings.centred_groups(op, node.inputs[0])
            op.add_output(op.Identity(variances, into=f"{node.name}/variance"), FLOAT)

    probe, given = widened(model), list(feeds)
    edit_in_place(probe, watch)
    blank = {name: np.zeros_like(a) if is_float(a.dtype) else a for name, a in given[0].items()}
    try:
        runs = list(map(Session(probe, libraries), [*given, blank]))
    except RunError:
        return {}
    errors = {}
    for name, epsilon in epsilons.items():
        least = np.min([run[f"{name}/variance"].min(initial=np.inf) for run in runs]).item()
        errors[name] = abs(math.sqrt((least + epsilon) / (least + KERNELS_EPSILON)) - 1)
    return errors


def with_own_epsilons(model: ModelProto, harmless: Collection[str]) -> tuple[ModelProto, list[str]]:
    """Spell out each such norm of a lowered graph but the harmless. Return it, and their names."""
    norms = (node for graph in graphs(model.graph) for node in _with_other_epsilons(graph))
    return _spelled_out(model, [node.name for node in norms if node.name not in harmless])


def without_norms_of_inputs(
    model: ModelProto, handoffs: Collection[str], on_host: Collection[str]
) -> tuple[ModelProto, list[str]]:
    """Spell out each group norm of an input, or of what a part hands to the next, likewise."""
    given = {*handoffs, *(value.name for value in model.graph.input)}
    for node in model.graph.node:
        if node.op_type in ("Identity", "Reshape") and node.input[0] in given:
            given.add(node.output[0])
    norms = (node for node in _group_norms(model.graph) if node.input[0] in given)
    return _spelled_out(model, [node.name for node in norms if node.name not in on_host])


def _spelled_out(model: ModelProto, names: list[str]) -> tuple[ModelProto, list[str]]:
    ways = dict.fromkeys(names, (spellings.group_norm_spelled_out,))
    new = spellings.respelled(model, ways) if ways else None
    return (new, names) if new else (model, [])


def _group_norms(graph: GraphProto) -> Iterator[NodeProto]:
    """PyTorch exports one as a reshaped instance norm."""
    reshaped = {node.output[0] for node in graph.node if node.op_type == "Reshape"}
    for node in graph.node:
        if node.op_type == "GroupNormalization" or (
            node.op_type == "InstanceNormalization" and node.input[0] in reshaped
        ):
            yield node


def _with_other_epsilons(graph: GraphProto) -> Iterator[NodeProto]:
    for node in _group_norms(graph):
        if not math.isclose(_epsilon(node), KERNELS_EPSILON, rel_tol=1e-6):
            yield node


def _epsilon(norm: NodeProto) -> float:
    return float(attribute(norm, "epsilon", KERNELS_EPSILON))
