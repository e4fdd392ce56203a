"""Marking a tensor so that TensorRT writes it to memory, and fuses nothing across it."""

from collections.abc import Collection

from onnx import ModelProto, helper

from trtforge.compiler.graph import edit
from trtforge.core.tensors import UNFUSED


def with_unfused(model: ModelProto, tensors: Collection[str]) -> ModelProto:
    """A copy in which each tensor is first made under a name that the builder looks for."""
    new, rewritten = edit.copy(model), []
    unmarked = {*tensors} - {name.removeprefix(UNFUSED) for name in unfused_tensors(model)}
    for node in new.graph.node:
        rewritten.append(node)
        for index, name in enumerate(node.output):
            if name in unmarked and not name.startswith(UNFUSED):
                node.output[index] = marked = UNFUSED + name
                rewritten.append(helper.make_node("Identity", [marked], [name], marked))
    edit.set_nodes(new.graph, rewritten)
    return new


def unfused_tensors(model: ModelProto) -> set[str]:
    """The names of the tensors that are marked."""
    return {name for node in model.graph.node for name in node.output if name.startswith(UNFUSED)}
