"""An engine that takes and gives PyTorch tensors."""

from pathlib import Path
from typing import Any

import torch

from trtforge.core.errors import TrtforgeError
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.engine import Device, Engine, find_model, open_contexts
from trtforge.serve.calls.on_stream import StreamEngine


class UnprovenCallError(TrtforgeError):
    """A module was called in a way that its engines were not built and validated for."""


class TorchEngine:
    """Runs one module's graph: on the caller's stream, unless part of it runs on the host."""

    def __init__(self, contexts: ContextPool) -> None:
        self._engine, self._interface = Engine(contexts), contexts.interface
        is_on_gpu = contexts.is_one_engine and torch.cuda.is_available()
        self._on_stream = StreamEngine(contexts) if is_on_gpu else None

    @classmethod
    def load(cls, folder: Path, device: Device) -> "TorchEngine":
        """Load a built graph on a GPU, or its fp32 form on the CPU."""
        return cls(open_contexts(*find_model(folder), device))

    def __call__(self, feed: dict[str, Any], types: dict[str, str]) -> list[Any]:
        """Return the outputs in these types, on the device that made them."""
        for name, value in self._interface.frozen.items():
            if (given := feed[name].tolist()) != value:
                raise UnprovenCallError(
                    f'the argument "{name}" is {given}, and an engine has {value} built in.',
                    "Give `fallback=True` to trtforge.apply, which runs such calls in PyTorch.",
                )
        ports = self._interface.inputs
        wanted = {name: getattr(torch, kind) for name, kind in types.items()}
        if self._on_stream:
            return self._on_stream({name: feed[name] for name in ports}, wanted)
        arrays = {
            name: feed[name].detach().to("cpu", getattr(torch, port.dtype)).contiguous().numpy()
            for name, port in ports.items()
        }
        found = self._engine.run(arrays)
        return [torch.tensor(found[name], device="cpu").to(kind) for name, kind in wanted.items()]
