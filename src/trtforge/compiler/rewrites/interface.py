"""Narrower inputs, which cost less to send to the GPU. They change how the engine is called."""

import numpy as np
from onnx import ModelProto
from onnx_ir import DataType

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.values import FLOAT
from trtforge.core.batching import Interface, Pixels
from trtforge.core.config.recipe import InputType
from trtforge.core.errors import TrtforgeError


def with_input_type(
    model: ModelProto, interface: Interface, dtype: InputType, pixels: Pixels | None
) -> tuple[ModelProto, Interface]:
    """Return a model and an interface whose fp32 inputs have a narrower type.

    float16 takes the same values. uint8 takes raw pixels, and normalises them in the graph.
    """
    floats = [
        value.name for value in model.graph.input if value.type.tensor_type.elem_type == FLOAT
    ]
    if not floats or (dtype == "uint8" and pixels is None):
        needs = "images as its data, and a float input" if dtype == "uint8" else "a float32 input"
        raise TrtforgeError(f"input_type: {dtype} is for a model with {needs}.", "Remove it.")
    interface = interface.model_copy(deep=True)

    def narrow(op: Editor) -> None:
        for name in reversed(floats):
            x, port = op.by_name[name], interface.inputs[name]
            x.dtype = DataType.from_numpy(np.dtype(dtype))
            port.dtype, port.pixels = dtype, pixels if dtype == "uint8" else None
            if port.pixels is None:
                op.redirect(x, op.cast(x, FLOAT, f"{name}/as_exported"))
                continue
            gain, offset = port.pixels.arrays()
            scaled = op.Mul(op.cast(x, FLOAT, f"{name}/raw"), gain, into=f"{name}/scaled")
            op.redirect(x, op.Add(scaled, offset, into=f"{name}/as_exported", name=f"{name}/shift"))

    return edited(model, narrow), interface
