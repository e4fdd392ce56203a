"""`module:function`: a PyTorch model made by the user's own code."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trtforge.core.config.data import TorchInput
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.tracing.watch import watching
from trtforge.core.usercode import load_function
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import (
    Axes,
    Tensors,
    export_checked,
    load_checkpoint,
    load_weights,
    renaming_notes,
)
from trtforge.ingest.sources.torch_sizes import naming_sizes_that_run


class ByName(torch.nn.Module):
    """Calls a module with named inputs, so that their order in params.yaml does not matter."""

    def __init__(self, module: Any, names: list[str]) -> None:
        super().__init__()
        self.wrapped, self.names = module, names
        parameters = inspect.signature(module.forward).parameters
        self.by_keyword = set(names) <= set(parameters)

    def forward(self, *tensors: Any) -> Any:
        """Pass each input under its name."""
        if self.by_keyword:
            result = self.wrapped(**dict(zip(self.names, tensors, strict=True)))
        else:
            result = self.wrapped(*tensors)
        return dict(result) if isinstance(result, Mapping) else result


def export_module(settings: ExportSettings) -> Exported:
    """Call the user's function, and export what it returns."""
    if not settings.inputs:
        raise TrtforgeError(
            f"the inputs of {settings.source} are not given.",
            "Add them to the model in params.yaml, such as `inputs: {image: [batch, 3, 224, "
            "224]}`.",
        )
    make = load_function(settings.source)
    torch.manual_seed(0)
    with explained(f"{settings.source} failed.", "It takes no arguments, and returns the model."):
        module = make()
    if not isinstance(module, torch.nn.Module):
        raise TrtforgeError(
            f"{settings.source} returned {type(module).__name__}, not a torch.nn.Module."
        )
    if settings.checkpoint:
        load_weights(module, load_checkpoint(settings.checkpoint), settings.checkpoint)
    return export_torch(module, settings)


def feed_maker(settings: ExportSettings) -> tuple[Callable[[int, str], Tensors], Axes]:
    """What makes up inputs for a batch size at `min`, `opt` or `max`; and the open axes."""
    axes = {
        name: {axis: dim for axis, dim in enumerate(port.shape) if isinstance(dim, str)}
        for name, port in settings.inputs.items()
    }
    named = {dim for dims in axes.values() for dim in dims.values()}
    if unsized := sorted(named - {"batch", *settings.shapes}):
        raise TrtforgeError(
            f"`inputs` has axes with no size: {listed(unsized)}.",
            'Name the batch axis "batch", and give every other under `shapes`.',
        )

    def make_feed(batch: int, at: str) -> Tensors:
        sizes = {"batch": batch} | {
            name: getattr(span, at) for name, span in settings.shapes.items()
        }
        return {name: _example(port, sizes) for name, port in settings.inputs.items()}

    return make_feed, axes


def export_torch(module: Any, settings: ExportSettings) -> Exported:
    """A module to ONNX. It is left on the CPU, in fp32 and in evaluation mode."""
    make_feed, axes = feed_maker(settings)
    wrapped = ByName(module.cpu().float().eval(), list(settings.inputs))
    example = make_feed(2, "opt")
    with (
        torch.no_grad(),
        naming_sizes_that_run(wrapped, example, axes, settings, {}),
        explained("the model does not run on `inputs`.", "Check their shapes and types."),
        watching(),  # A model may load its weights only when it is first called.
    ):
        outputs = output_names(wrapped(*example.values()))
    model, error = export_checked(
        wrapped, make_feed, axes, settings.opset, outputs, bool(settings.shapes)
    )
    notes = renaming_notes(outputs, settings.inputs)
    return Exported(model, ExportInfo(framework_error=error, notes=notes))


def _example(port: TorchInput, sizes: Mapping[str, int]) -> Any:
    shape = [sizes[dim] if isinstance(dim, str) else dim for dim in port.shape]
    if port.dtype == "float32":
        return torch.randn(shape)
    # Ones and a few zeros suit token ids and masks alike.
    values = torch.randint(256, shape) if port.dtype == "uint8" else torch.rand(shape) < 0.9
    return values.to(getattr(torch, port.dtype))


def output_names(result: Any) -> list[str] | None:
    """Return a name for each tensor that a module returns, or None if they are nested."""
    if torch.is_tensor(result):
        return ["output"]
    if isinstance(result, Mapping) and all(map(torch.is_tensor, result.values())):
        return list(map(str, result))
    if isinstance(result, tuple | list) and all(map(torch.is_tensor, result)):
        return list(getattr(result, "_fields", ())) or [f"output_{n}" for n in range(len(result))]
    return None
