"""An engine that takes and gives PyTorch tensors."""

from pathlib import Path
from typing import Any

import torch

from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.engine import Device, Engine, find_model, open_contexts


class TorchEngine:
    """Runs one module's graph. Tensors that are on the GPU stay there."""

    def __init__(self, contexts: ContextPool) -> None:
        self._engine, ports = Engine(contexts), contexts.interface.inputs
        self._types = {name: getattr(torch, port.dtype) for name, port in ports.items()}
        self._takes_gpu_tensors = contexts.has_runners

    @classmethod
    def load(cls, folder: Path, device: Device) -> "TorchEngine":
        """Load a built graph on a GPU, or its fp32 form on the CPU."""
        return cls(open_contexts(*find_model(folder), device))

    def __call__(self, feed: dict[str, Any], types: dict[str, str]) -> list[Any]:
        """Return the outputs in these types, on the GPU if any input is there."""
        home = next((each.device for each in feed.values() if each.is_cuda), torch.device("cpu"))
        place = home if self._takes_gpu_tensors else torch.device("cpu")
        given = {
            name: tensor.detach().to(place, self._types.get(name, tensor.dtype)).contiguous()
            for name, tensor in feed.items()
        }
        if place.type == "cuda":
            # Through DLPack the engine's stream waits for the caller's current one.
            found = {name: torch.from_dlpack(x) for name, x in self._engine.run(given).items()}
        else:
            arrays = self._engine.run({name: tensor.numpy() for name, tensor in given.items()})
            found = {name: torch.tensor(array) for name, array in arrays.items()}
        return [found[name].to(home, getattr(torch, kind)) for name, kind in types.items()]
