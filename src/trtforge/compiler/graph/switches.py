"""An If that a setting decides: an input that all samples share, such as a sampling rate."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.branches import compute_before, take_branch
from trtforge.compiler.graph.conversions import give_subgraphs_weights
from trtforge.compiler.graph.editor import edited
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.observe import values_of
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import downstream
from trtforge.compiler.graph.widen import widened
from trtforge.core.errors import GraphError, listed
from trtforge.core.tensors import Arrays


def resolve_switches(
    model: ModelProto,
    settings: Collection[str],
    feed: Arrays,
    has_fixed_sizes: bool,
    libraries: Sequence[str],
) -> tuple[ModelProto, list[str], list[str]]:
    """Take each network out of the branch that the settings choose, to be treated as any other.

    The If stays for other settings, unless its other branch cannot run on inputs of these sizes.
    The settings that decide it are then frozen.

    Returns:
        The graph, the names of the frozen inputs, and notes.
    """
    frozen, notes, seen = list[str](), list[str](), set[str]()
    while node := _next_switch(model, settings, seen):
        name, condition = node.name, node.input[0]
        seen.add(name)
        try:
            is_true = bool(values_of(model, [condition], feed, libraries)[condition].item())
        except GraphError:  # The stage that proves the graph reports that.
            break
        if not _runs(model, name, not is_true, feed, libraries):
            deciding = [s for s in settings if condition in downstream(model.graph, [s])]
            model = tidied(edited(model, partial(take_branch, name=name, condition=is_true)))
            edit.freeze(model.graph, {s: feed[s] for s in deciding if s not in frozen})
            frozen += deciding
            notes.append(
                f'Only one branch of "{name}" runs on inputs of these sizes, so what chooses it '
                f"became constant: {listed(deciding)}."
            )
        elif has_fixed_sizes:  # Or it might not run at the sizes that go with another setting.
            move = partial(compute_before, name=name, condition=is_true)
            if (new := edited(model, move, give_subgraphs_weights)) is not model:
                notes.append(f'The branch of "{name}" that the data takes now always runs.')
                model = tidied(new)
    return model, frozen, notes


def _next_switch(model: ModelProto, settings: Collection[str], seen: set[str]) -> NodeProto | None:
    graph = model.graph
    others = (value.name for value in graph.input if value.name not in settings)
    decided = downstream(graph, settings) - downstream(graph, others)
    switches = (node for node in graph.node if node.op_type == "If" and node.input[0] in decided)
    return next((node for node in switches if node.name not in seen), None)


def _runs(
    model: ModelProto, name: str, condition: bool, feed: Arrays, libraries: Sequence[str]
) -> bool:
    """Return whether one branch of an If runs on a feed, whichever the feed itself chooses."""
    probe = edit.copy(model)
    (node,) = (node for node in probe.graph.node if node.name == name)
    node.input[0] = f"{name}/forced"
    edit.freeze(probe.graph, {node.input[0]: np.array(condition)})
    del probe.graph.output[:]
    edit.add_outputs(probe, filter(None, node.output))
    edit.prune(probe.graph)
    try:
        Session(widened(probe), libraries)(feed)
    except GraphError:
        return False
    return True
