"""One kernel for a layer's new keys, values and queries, where TensorRT would launch three.

A small model's step is bound by its launches. TensorRT joins kernels that read a small value which
nothing else reads, so each layer gets one: a flag that is always true, and that it cannot fold.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.walk import consumers, producers
from trtforge.runtime.drivers.loop.record import SLOTS, following

MOVES = ("Cast", "Reshape", "Transpose")


def join_cache_writes(step: ModelProto, caches: Sequence[str]) -> None:
    """It changes no value."""
    graph, types = step.graph, edit.element_types(step)
    made_by, readers = producers(graph), consumers(graph)
    before: dict[str, list[NodeProto]] = {}  # By the output of the node that they must precede.

    def source(name: str) -> NodeProto:
        node = made_by.get(name, NodeProto())
        return source(node.input[0]) if node.op_type in MOVES else node

    def users(name: str) -> list[NodeProto]:
        found = (users(n.output[0]) if n.op_type in MOVES else [n] for n in readers[name])
        return [node for own in found for node in own if node.op_type != "Shape"]

    def constant(name: str, value: int) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array([value]), name))
        return name

    def made(operator: str, name: str, *inputs: str, **attributes: Any) -> NodeProto:
        return helper.make_node(operator, inputs, [name], name, **attributes)

    flags = []
    for layer, pair in enumerate(zip(caches[::2], caches[1::2], strict=True)):
        keys, values = (source(following(name)) for name in pair)
        if {keys.op_type, values.op_type} != {"Where"} or keys.input[0] != values.input[0]:
            continue
        at, own, flag, fresh, one, query = (f"{pair[0]}/joined/{n}" for n in range(6))
        flags += [
            made("Slice", at, SLOTS, constant(f"{at}/from", 0), constant(f"{at}/to", 1)),
            made("Greater", flag, at, constant(own, -1 - layer)),
        ]
        first = next(node for node in graph.node if node in (keys, values))
        before[first.output[0]] = [made("And", fresh, keys.input[0], flag)]
        keys.input[0] = values.input[0] = fresh
        for product in users(keys.output[0]):
            turned = source(product.input[0])  # By rotary positions, or by a scale.
            if product.op_type in ("MatMul", "Attention") and turned.op_type in ("Add", "Mul"):
                before[turned.output[0]] = [
                    made("Cast", one, flag, to=types[turned.output[0]]),
                    made("Mul", query, turned.input[0], one),
                ]
                turned.input[0] = query
                break
    nodes = (new for node in graph.node for new in (*before.get(node.output[0], ()), node))
    edit.set_nodes(graph, [*flags, *nodes])
