"""A Keras 3 `.keras` file, run on Keras's PyTorch backend."""

import os
from pathlib import Path
from typing import Any

import torch

from trtforge.core.config.data import ImagePreprocess
from trtforge.core.errors import TrtforgeError, explained
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import Tensors, export_checked


class Positional(torch.nn.Module):
    """A Keras model as a PyTorch module that takes its inputs in order."""

    def __init__(self, model: Any, keras: Any) -> None:
        super().__init__()
        self.wrapped, self.tree = model, keras.tree

    def forward(self, *tensors: Any) -> Any:
        """Call the Keras model as it expects to be called."""
        inputs = (
            self.tree.pack_sequence_as(self.wrapped.input, tensors) if tensors[1:] else tensors[0]
        )
        return tuple(self.tree.flatten(self.wrapped(inputs, training=False)))


def export_keras(settings: ExportSettings) -> Exported:
    """A Keras 3 file as ONNX, by way of its PyTorch backend."""
    os.environ |= {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"}
    import keras

    way_out = "It must be a Keras 3 model with an Input, and with no Lambda or custom layers."
    with explained(f"cannot read {settings.source}.", way_out):
        model = keras.saving.load_model(
            Path(settings.source).expanduser(), compile=False, safe_mode=True
        )
        ports = {tensor.name: tensor for tensor in model.inputs}
        outputs = getattr(model, "output_names", None) or [model.layers[-1].name]
    keys = {
        name: {
            axis: f"{name}:{axis}" for axis, dim in enumerate(port.shape) if axis and dim is None
        }
        for name, port in ports.items()
    }
    for key in (key for axes in keys.values() for key in axes.values()):
        if key not in settings.shapes:
            raise TrtforgeError(
                f'the axis "{key}" has no size.', f'Add `shapes: {{"{key}": SIZE}}` to the model.'
            )

    def make_feed(batch: int, at: str) -> Tensors:
        feed = {}
        for name, port in ports.items():
            sizes = {0: batch} | {
                a: getattr(settings.shapes[key], at) for a, key in keys[name].items()
            }
            values = torch.rand([dim or sizes[axis] for axis, dim in enumerate(port.shape)])
            # Images, which are what has four axes, come as 0 to 255.
            feed[name] = (values * (255 if values.ndim == 4 else 2)).to(getattr(torch, port.dtype))
        return feed

    axes = {name: {0: "batch", **keys[name]} for name in ports}
    graph, error = export_checked(
        Positional(model, keras), make_feed, axes, settings.opset, outputs
    )
    activation = getattr(model.layers[-1], "activation", None)
    classifies = activation is keras.activations.softmax or isinstance(
        model.layers[-1], keras.layers.Softmax
    )
    rescales = any(isinstance(layer, keras.layers.Rescaling) for layer in model._flatten_layers())
    info = ExportInfo(
        task="classification" if classifies else None,
        preprocess=ImagePreprocess(resize="stretch", scale=1) if rescales else None,
        framework_error=error,
    )
    return Exported(graph, info)
