"""Narrower inputs, which cost less to send to the GPU. They change how the engine is called."""

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.widen import FLOAT, cast
from trtforge.core.batching import Interface, Pixels
from trtforge.core.config.recipe import InputType
from trtforge.core.errors import TrtforgeError


def with_input_type(
    model: ModelProto, interface: Interface, dtype: InputType, pixels: Pixels | None
) -> tuple[ModelProto, Interface]:
    """float16 takes the same values. uint8 takes raw pixels, and normalises them in the graph."""
    floats = [
        value.name for value in model.graph.input if value.type.tensor_type.elem_type == FLOAT
    ]
    if not floats or (dtype == "uint8" and pixels is None):
        needs = "images as its data, and a float input" if dtype == "uint8" else "a float32 input"
        raise TrtforgeError(f"input_type: {dtype} is for a model with {needs}.", "Remove it.")
    model, interface, front = edit.copy(model), interface.model_copy(deep=True), []
    edit.redirect(model.graph, {name: f"{name}/as_exported" for name in floats})
    for value in (value for value in model.graph.input if value.name in floats):
        name, port = value.name, interface.inputs[value.name]
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        port.dtype, port.pixels = dtype, pixels if dtype == "uint8" else None
        if port.pixels is None:
            front.append(cast(name, f"{name}/as_exported", FLOAT))
            continue
        gain, offset, raw, scaled = (f"{name}/{x}" for x in ("gain", "offset", "raw", "scaled"))
        model.graph.initializer.extend(
            map(numpy_helper.from_array, port.pixels.arrays(), (gain, offset))
        )
        front += [
            cast(name, raw, FLOAT),
            helper.make_node("Mul", [raw, gain], [scaled], scaled),
            helper.make_node("Add", [scaled, offset], [f"{name}/as_exported"], f"{name}/shift"),
        ]
    edit.set_nodes(model.graph, [*front, *model.graph.node])
    return model, interface
