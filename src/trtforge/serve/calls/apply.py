"""`trtforge.apply`."""

import os
from pathlib import Path
from typing import Any, TypeVar

from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.records.call import MODULES, CallProgram
from trtforge.runtime.checks import integrity
from trtforge.runtime.engine import Device
from trtforge.serve.calls.engines import TorchEngine
from trtforge.serve.calls.modules import (
    find_modules,
    for_inference,
    settings_checksums,
    weight_checksums,
)
from trtforge.serve.calls.replacement import put_engines
from trtforge.serve.calls.spot_check import SpotCheck, worst_validated_error

Model = TypeVar("Model")


def apply(
    bundle: str | os.PathLike[str],
    model: Model,
    *,
    device: Device | None = None,
    fallback: bool = False,
) -> Model:
    """Return a copy of a PyTorch program that runs on a bundle's engines.

    The copy shares the memory of the model's parameters, and is in evaluation mode. The model is
    left as it is.

    Args:
        bundle: The folder of a bundle that was built with `call`.
        model: The object that `call` was given: a module, or anything that holds modules.
        device: The number of a GPU, or "cpu" for the bundle's fp32 graphs in ONNX Runtime. By
            default each engine is on its module's GPU, or on the first if the module is on none.
        fallback: Whether a call outside the recorded shapes and arguments runs in PyTorch.
            Otherwise it raises a `TrtforgeError`.

    Raises:
        TrtforgeError: The bundle is damaged or cannot run here, or the model has other weights.
    """
    folder = Path(bundle).expanduser()
    if not (folder / CallProgram.FILE).is_file():
        raise TrtforgeError(
            f"{folder} is not the bundle of a model with `call`.",
            "Bundles are in models/package/bundles. Load any other with trtforge.Predictor or "
            "trtforge.Engine.",
        )
    integrity.check_bundle(folder, CallProgram.FILE)
    program = CallProgram.load(folder)
    check_weights(program, model)
    modules, engines = find_modules(model), {}
    for name, owner in program.graph_owners.items():
        if owner.path not in modules:
            raise TrtforgeError(
                f'the model has no module "{owner.path}", for which the bundle has an engine.',
                "Give the model that the bundle was built with.",
            )
        own = next((each.device for each in modules[owner.path].parameters() if each.is_cuda), 0)
        engines[name] = TorchEngine.load(folder / MODULES / name, own if device is None else device)
    checks = {name: SpotCheck(worst_validated_error(folder / MODULES / name)) for name in engines}
    put_engines(fast := for_inference(model), program, engines, fallback, checks)
    return fast


def check_weights(program: CallProgram, model: Any, found: dict[str, str] | None = None) -> None:
    """Refuse other weights than the program was proven with. `found` has their checksums."""
    found = found or weight_checksums(model)
    paths = dict.fromkeys([*program.weights, *found])
    other = [path or "model" for path in paths if found.get(path) != program.weights.get(path)]
    modules = find_modules(model)
    for each in (each for each in program.modules if each.buffers and each.path in modules):
        own = settings_checksums(modules[each.path])
        changed = (path for path, checksum in each.buffers.items() if own.get(path) != checksum)
        other += [f"{each.path}.{path.replace('_buffers.', '')}".lstrip(".") for path in changed]
    if other:
        raise TrtforgeError(
            f"the model has other weights than the bundle was built with, in {listed(other, 4)}.",
            "Give the same model in the same element type, or build again from this one.",
        )
