"""A `.pt2` program from `torch.export.save`."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree

from trtforge.core.errors import TrtforgeError, explained
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import check_export, to_onnx


def export_pt2(settings: ExportSettings) -> Exported:
    """A `torch.export` program as ONNX."""
    file = Path(settings.source).expanduser()
    # This overrides the `weights_only=False` that torch.export.load falls back to.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    with explained(f"cannot read {file}.", "Save it again with torch.export.save."):
        _refuse_objects(file)
        _register_operators(file)
        program = torch.export.load(file)
        leaves, structure = _pytree.tree_flatten(program.example_inputs)
    if not all(map(torch.is_tensor, leaves)):
        raise TrtforgeError(
            f"{file} has inputs that are not tensors.", "Export it with tensors only."
        )
    example = dict(zip(program.graph_signature.user_inputs, leaves, strict=True))
    module = program.module()

    def forward(*tensors: Any) -> Any:
        args, kwargs = _pytree.tree_unflatten(tensors, structure)
        return module(*args, **kwargs)

    model = to_onnx(program, example, {}, settings.opset)
    torch.manual_seed(0)
    # A saved example is often all zeros, which would prove little.
    varied = {n: torch.randn_like(t) if t.is_floating_point() else t for n, t in example.items()}
    return Exported(model, ExportInfo(framework_error=check_export(model, forward, [varied])))


def _refuse_objects(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        configs = [
            json.loads(archive.read(name)) for name in names if name.endswith("_config.json")
        ]
    pickled = any(entry["use_pickle"] for config in configs for entry in config["config"].values())
    if pickled or any("/aotinductor/" in name for name in names):
        raise TrtforgeError(
            f"{file} holds pickled objects or compiled code, which trtforge does not load.",
            "If you trust it, load it in a function of your own, and set `source: "
            "module:function`.",
        )


def _register_operators(file: Path) -> None:
    """Importing a library does that. The file does not get to choose which are imported."""
    with zipfile.ZipFile(file) as archive:
        graphs = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    if any(b"torch.ops.torchvision." in graph for graph in graphs):
        with explained(f"{file} has operators of torchvision.", "Run `pip install torchvision`."):
            import torchvision  # noqa: F401
