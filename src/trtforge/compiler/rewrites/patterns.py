"""Matching a fixed pattern of nodes, with the matcher of onnxscript's rewriter."""

import functools
from collections.abc import Callable

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.values import Node, Value

PatternFunction = Callable[..., Value]


def match(op: Editor, pattern: PatternFunction, last: Node | None) -> dict[str, Value] | None:
    """Return a pattern's variables by name if it ends in the node `last`, and otherwise None.

    A pattern is written as for onnxscript: its first parameter makes nodes, and the others are its
    variables. No match reaches past an output, where two parts of a model may meet.
    """
    found = last and _compiled(pattern).match(
        op.model, op.graph, last, check_nodes_are_removable=False
    )
    if not found or any(n is not last and n.outputs[0].is_graph_output() for n in found.nodes):
        return None
    return found.bindings


@functools.cache
def _compiled(pattern: PatternFunction) -> Value:
    from onnxscript.rewriter.pattern import Pattern  # Checking params.yaml does not need it.

    return Pattern(pattern)
