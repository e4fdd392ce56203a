"""A TorchScript file, which only PyTorch's older exporter can turn into ONNX."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto, helper
from torch.jit._serialization import load  # Newer releases have no public names for these two.
from torch.jit._trace import trace
from torch.utils import _pytree

from trtforge.compiler.graph import files
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.from_module import feed_maker, output_names
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import (
    EXPORT_BATCH,
    Axes,
    Tensors,
    check_export,
    further_feeds,
    name_ports,
    renaming_notes,
)

NEWEST_OPSET = 20


class Flat(torch.nn.Module):
    """Gives a module's tensors as one tuple, since the exporter takes no dict."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.wrapped = module

    def forward(self, *tensors: Any) -> Any:
        """Return every tensor of the result, in its order."""
        return tuple(filter(torch.is_tensor, _pytree.tree_leaves(self.wrapped(*tensors))))


def export_torchscript(settings: ExportSettings) -> Exported:
    """Export a module that was scripted or traced, at the shapes in `inputs`."""
    file = Path(settings.source).expanduser()
    with explained(f"cannot read {file} as TorchScript.", "Give a file from torch.jit.save."):
        module = load(file, map_location="cpu").float()
        arguments = [argument.name for argument in module.forward.schema.arguments[1:]]
    flat = Flat(module).eval()
    inputs = {name: settings.inputs[name] for name in _in_order(settings, arguments)}
    make_feed, axes = feed_maker(settings.model_copy(update={"inputs": inputs}))
    torch.manual_seed(0)
    example = make_feed(EXPORT_BATCH, "opt")
    way_out = "Check their shapes and types. A traced model may take only the sizes of its trace."
    with torch.no_grad(), explained("the model does not run on `inputs`.", way_out):
        result = module(*example.values())
    count = sum(map(torch.is_tensor, _pytree.tree_leaves(result)))
    outputs = output_names(result) or [f"output_{number}" for number in range(count)]
    model = _to_onnx(flat, example, axes, min(settings.opset, NEWEST_OPSET), outputs)
    feeds = [example, *further_feeds(make_feed)]
    error = check_export(model, flat, feeds, bool(settings.shapes))
    notes = renaming_notes(outputs, inputs)
    return Exported(model, ExportInfo(framework_error=error, notes=notes))


def _in_order(settings: ExportSettings, arguments: Sequence[str]) -> Sequence[str]:
    """The names of `inputs`, in the order of the arguments if they are named after those."""
    names = list(settings.inputs)
    is_by_name = set(names) <= set(arguments)
    if not names or (is_by_name and set(names) != set(arguments[: len(names)])):
        raise TrtforgeError(
            f"{settings.source} takes {listed(arguments)}, and `inputs` has {listed(names)}.",
            "A TorchScript file holds no shapes. Give them from the first argument on, such as "
            "`inputs: {image: [batch, 3, 224, 224]}`.",
        )
    return arguments[: len(names)] if is_by_name else names


def _to_onnx(
    module: Any, example: Tensors, axes: Axes, opset: int, outputs: Sequence[str]
) -> ModelProto:
    way_out = "Export the module that it was made from, with `source: module:function`."
    with (
        tempfile.TemporaryDirectory() as scratch,
        explained("PyTorch cannot export this TorchScript model.", way_out),
    ):
        file = Path(scratch) / "exported.onnx"
        torch.onnx.export(
            trace(module, tuple(example.values()), check_trace=False),
            tuple(example.values()),
            str(file),
            dynamo=False,
            opset_version=opset,
            input_names=list(example),
            dynamic_axes={name: dict(own) for name, own in axes.items()},
        )
        model = files.load(file)
    # The exporter drops an input that nothing reads, and the user's data still has it.
    kept = {value.name: value for value in model.graph.input}
    ports = [kept.get(name) or _port(name, tensor, axes) for name, tensor in example.items()]
    model.graph.ClearField("input")
    model.graph.input.extend(ports)
    name_ports(model, example, axes, outputs)
    return model


def _port(name: str, tensor: Any, axes: Axes) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
    dims = [axes[name].get(axis, size) for axis, size in enumerate(tensor.shape)]
    return helper.make_tensor_value_info(name, kind, dims)
