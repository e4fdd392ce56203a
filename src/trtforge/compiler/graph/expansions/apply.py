"""Applying the expansions to a graph."""

from collections import Counter
from collections.abc import Callable, Iterable

from onnx import ModelProto

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.expansions import (  # noqa: F401 - importing one registers its expansions
    deformable,
    einsum,
    forms,
    functions,
    fused,
    masked,
    nms_plugins,
    quantized,
    recurrent,
    scatters,
    sequences,
    signals,
)
from trtforge.compiler.graph.expansions.registry import Expansion, Registry
from trtforge.compiler.graph.values import Node
from trtforge.compiler.graph.walk import nodes


def expanded(
    model: ModelProto, registry: Registry, tidy: Callable[[ModelProto], ModelProto]
) -> tuple[ModelProto, Counter[str]]:
    """Expand a graph until nothing more can be. Return it, and a count for each operator.

    Expanding a node shows the shapes behind it, and may itself make nodes that need expanding.
    """
    done = Counter[str]()
    while any((node.domain, node.op_type) in registry for node in nodes(model.graph)):
        new, found = expanded_once(model, lambda n: registry.get((n.domain, n.op_type), ()))
        if not found:
            break
        done.update(found)
        model = tidy(new)
    return model, done


def expanded_once(
    model: ModelProto, expansions_for: Callable[[Node], Iterable[Expansion]]
) -> tuple[ModelProto, list[str]]:
    """Visit each node once. Return the graph, and the operator of each node that was expanded."""
    found = []

    def expand(op: Editor) -> None:
        for node in op.nodes(nested=True):
            if any(_replaces(op, node, expansion) for expansion in expansions_for(node)):
                found.append(node.op_type)

    return edited(model, expand, infer=True), found


def _replaces(op: Editor, node: Node, expansion: Expansion) -> bool:
    op.visit(node)
    results = expansion(op, *node.inputs) if any(map(op.is_used, node.outputs)) else None
    if results is None:
        return False
    made = op.replace(node, *(results if isinstance(results, tuple) else [results]))
    # keep_fp32 and the report know the node by its name, so that goes to its likeliest heir.
    heirs = [each for each in made if each.op_type in (node.op_type, "Conv", "MatMul")]
    for heir in heirs[:1] or made[-1:]:
        heir.name = node.name
    op.commit()  # The expansion of a later node looks at what this one made.
    return True
