"""A PyTorch module that is in memory to an ONNX file, written again only if the module changed."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtforge.compiler.graph import files
from trtforge.core.config.data import TorchInput
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.stored import digest
from trtforge.core.tensors import is_float
from trtforge.ingest.datasets.arrays import LABEL_KEYS
from trtforge.ingest.sources.export import quietly
from trtforge.ingest.sources.from_module import ByName, export_torch, feed_maker
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import load_checkpoint, load_weights, trace_options
from trtforge.project.params.schema import Model
from trtforge.project.versions import versions

GIVE_INPUTS = 'Give `inputs`, such as inputs={"image": ["batch", 3, 224, 224]}.'


def export_once(module: Any, model: Model, opset: int, example: Any, file: Path) -> None:
    """Export a copy of the module to `file`, unless that already holds the same export.

    `example` is the data's first item, or the name of the data.
    """
    if not isinstance(module, torch.nn.Module):
        raise TrtforgeError(
            f"the model is {type(module).__name__}.", "Give a `source`, or a torch.nn.Module."
        )
    with explained("cannot copy the module.", "Save it with torch.export.save, and name the file."):
        module = copy.deepcopy(module).cpu().float().eval()
    if model.checkpoint:
        load_weights(module, load_checkpoint(model.checkpoint), model.checkpoint)
    with quietly(), torch.random.fork_rng(devices=[]):
        inputs = model.inputs or _inputs_like(example, module)
        settings = ExportSettings(source="", inputs=inputs, shapes=model.shapes, opset=opset)
        fingerprint, record = _fingerprint(module, settings), file.with_suffix(".sha256")
        if not (file.exists() and record.exists() and record.read_text() == fingerprint):
            record.unlink(missing_ok=True)
            files.save(export_torch(module, settings).model, file.parent)
            record.write_text(fingerprint)


def _fingerprint(module: Any, settings: ExportSettings) -> str:
    """Tracing takes a fraction of the export's time, and shows any change in code or weights."""
    make_feed, axes = feed_maker(settings)
    wrapped, weights = ByName(module, list(settings.inputs)), hashlib.sha256()
    way_out = "Check `inputs`, and make `torch.export.export` accept it."
    with explained("PyTorch cannot export the model.", way_out):
        program = torch.export.export(wrapped, **trace_options(wrapped, make_feed(2, "opt"), axes))
    for name, tensor in sorted((program.state_dict | program.constants).items()):
        weights.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        weights.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy())
    graphs = [str(each.graph) for each in program.graph_module.modules() if hasattr(each, "graph")]
    outputs, libraries = (
        str(program.call_spec.out_spec),
        versions(["torch", "onnxscript", "trtforge"]),
    )
    return digest([graphs, outputs, weights.hexdigest(), settings.model_dump(), libraries])


def _inputs_like(example: Any, module: Any) -> dict[str, TorchInput]:
    """The data's own shapes, with a batch axis in front if they have none."""
    if isinstance(example, str) and example.lower().endswith((".npz", ".npy")):
        with explained(f"cannot read {example}.", "Save it again with numpy.savez."):
            example = np.load(example, mmap_mode="r")
    parameters = list(inspect.signature(module.forward).parameters)
    if isinstance(example, np.ndarray):
        example = {parameters[0] if parameters else "input": example}
    if not isinstance(example, Mapping):
        raise TrtforgeError(
            "the shapes of the module's inputs cannot be told from the data.", GIVE_INPUTS
        )
    names = [name for name in example if name in parameters or name not in LABEL_KEYS]
    arrays = {name: np.asarray(example[name]) for name in names}
    for has_batch in (True, False):
        inputs = {
            name: TorchInput.model_validate(
                {"shape": ["batch", *array.shape[has_batch:]], "dtype": _dtype(array)}
            )
            for name, array in arrays.items()
        }
        make_feed = feed_maker(ExportSettings(source="", inputs=inputs))[0]
        try:
            with torch.no_grad():
                for batch in (2, 5):  # One size could match an axis that is no batch.
                    ByName(module, names)(*make_feed(batch, "opt").values())
        except Exception:  # A module that is given the wrong shape may raise anything.
            continue
        return inputs
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
    raise TrtforgeError(f"the module does not run on data like {shapes}.", GIVE_INPUTS)


def _dtype(array: Any) -> str:
    if is_float(array.dtype):
        return "float32"
    return array.dtype.name if array.dtype.name in ("int32", "uint8", "bool") else "int64"
