"""Applying the expansions to a graph."""

from collections import Counter
from collections.abc import Callable, Iterable

import onnx
import onnx_ir as ir
from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.graph.expansions import (  # noqa: F401 - importing one registers its expansions
    forms,
    functions,
    fused,
    masked,
    quantized,
    recurrent,
    scatters,
    sequences,
    signals,
)
from trtforge.compiler.graph.expansions.builder import Builder, Expansion, Registry, made_by
from trtforge.compiler.graph.walk import nodes


def expanded(
    model: ModelProto, registry: Registry, tidy: Callable[[ModelProto], ModelProto]
) -> tuple[ModelProto, Counter[str]]:
    """A graph in which nothing more can be expanded, and how often each operator was.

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
    model: ModelProto, expansions_for: Callable[[ir.Node], Iterable[Expansion]]
) -> tuple[ModelProto, list[str]]:
    """The graph after one pass over its nodes, and the operator of each that was expanded."""
    bare, large = files.skeleton(model)
    files.mark_as_external(bare, large)
    tree = ir.from_proto(onnx.shape_inference.infer_shapes(bare, data_prop=True))
    taken = {output.name for node in tree.graph.all_nodes() for output in node.outputs}
    taken |= {name for graph in tree.graphs() for name in graph.initializers}
    found = [
        node.op_type
        for node in list(tree.graph.all_nodes())
        for expansion in expansions_for(node)
        if node.graph is not None and _replace(Builder(node, tree, large, taken), expansion)
    ]
    return files.with_weights(ir.to_proto(tree), large) if found else model, found


def _replace(op: Builder, expansion: Expansion) -> bool:
    node, graph = op.node, op.node.graph
    results = expansion(op, *node.inputs) if op.wants(*range(len(node.outputs))) else None
    pairs = zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False)
    if results is None or graph is None:
        for unused in op.nodes:
            for index in range(len(unused.inputs)):
                unused.replace_input_with(index, None)
        return False
    old, new = [], list[ir.Value]()
    for number, (output, result) in enumerate(pairs):
        if op.wants(number):
            value = op.tensor(result)
            is_own = value.producer() in op.nodes and value not in new
            is_own &= not (made_by(value, "Constant") and output.is_graph_output())
            old.append(output)
            new.append(value if is_own else op.Identity(value))
    # keep_fp32 and the report know the node by its name, so that goes to its likeliest heir.
    heirs = [each for each in op.nodes if each.op_type in (node.op_type, "Conv", "MatMul")]
    (heirs or op.nodes[-1:])[0].name = node.name
    ir.convenience.replace_nodes_and_values(graph, node, [node], op.nodes, old, new)
    return True
