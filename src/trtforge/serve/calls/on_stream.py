"""Running an engine on PyTorch's current stream, with no wait on the host."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from trtforge.core.tensors import Shape
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.tensorrt.runner import Buffer, Runner

MOST_SHAPES = 16  # So many keep an execution context and a CUDA graph, as far as memory allows.


class StreamEngine:
    """Copies tensors into an engine's buffers, launches its CUDA graph, and copies the outputs."""

    def __init__(self, contexts: ContextPool) -> None:
        self._contexts, self._device = contexts, torch.device("cuda", contexts.device)
        self._buffers: dict[Runner, _Buffers] = {}
        contexts.keep_shapes(MOST_SHAPES)

    def __call__(self, feed: Mapping[str, Any], types: Mapping[str, Any]) -> list[Any]:
        """Return new tensors of these types, which later work on the current stream may read."""
        shapes = {name: tuple(tensor.shape) for name, tensor in feed.items()}
        stream = torch.cuda.current_stream(self._device)
        with self._contexts.runner(shapes) as runner:
            if (buffers := self._buffers.get(runner)) is None or not runner.is_bound_to(shapes):
                buffers = self._bind(runner, shapes)
            # The call before may have been on another stream, and still be using the buffers.
            stream.wait_event(buffers.released)
            try:
                for name, tensor in feed.items():
                    # Pinned memory would be read later, when the caller may have changed it.
                    is_safe = tensor.is_cuda or not tensor.is_pinned()
                    buffers.inputs[name].copy_(tensor.detach(), non_blocking=is_safe)
                runner.launcher.launch_on(stream.cuda_stream)
                return [buffers.outputs[name].to(kind, copy=True) for name, kind in types.items()]
            finally:
                buffers.released.record(stream)

    def _bind(self, runner: Runner, shapes: Mapping[str, Shape]) -> "_Buffers":
        if earlier := self._buffers.pop(runner, None):
            earlier.released.synchronize()  # New shapes may free what a queued run uses.
        runner.bind(shapes)
        self._buffers[runner] = _Buffers(runner, self._device)
        return self._buffers[runner]


class _Buffers:
    """A runner's inputs and outputs as PyTorch tensors, with the event of their last use."""

    def __init__(self, runner: Runner, device: Any) -> None:
        with torch.inference_mode(False):  # Or they could be written to only in that mode.
            self.inputs = {name: _view(each, device) for name, each in runner.inputs.items()}
            self.outputs = {name: _view(each, device) for name, each in runner.outputs.items()}
        self.released = torch.cuda.Event()


def _view(buffer: Buffer, device: Any) -> Any:
    memory = buffer.device
    described = {"shape": (memory.size,), "typestr": "|u1", "data": (memory.address, False)}
    owner = SimpleNamespace(memory=memory, __cuda_array_interface__=described | {"version": 2})
    content = torch.as_tensor(owner, device=device)[: buffer.size]
    return content.view(getattr(torch, buffer.dtype.name)).view(buffer.shape)
