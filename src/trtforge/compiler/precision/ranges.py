"""How large each float tensor gets on the calibration samples."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import ModelProto, helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.widen import FLOAT, widened
from trtforge.core.tensors import Arrays


def peaks(
    model: ModelProto, feeds: Iterable[Arrays], libraries: Sequence[str] = ()
) -> dict[str, float]:
    """The largest magnitude in each float weight, input and node output.

    The graph reduces each tensor as it is made, so none has to be kept.
    """
    probe = widened(model)
    graph, types = probe.graph, edit.element_types(probe)
    found = {
        tensor.name: float(np.abs(files.values(tensor)).max(initial=0))
        for tensor in graph.initializer
        if tensor.data_type == FLOAT
    }
    names = [
        *(value.name for value in graph.input),
        *(n for node in graph.node for n in node.output),
    ]
    watched = [name for name in names if types.get(name) == FLOAT]
    for name in watched:
        graph.node.append(helper.make_node("Abs", [name], [f"{name}/abs"]))
        graph.node.append(
            helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"], keepdims=0)
        )
    edit.add_outputs(probe, (f"{name}/peak" for name in watched))
    session = Session(probe, libraries)
    for outputs in map(session, feeds):
        for name in watched:
            found[name] = max(found.get(name, 0.0), float(outputs[f"{name}/peak"]))
    return found
