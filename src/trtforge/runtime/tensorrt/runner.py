"""One execution context with its stream, buffers and CUDA graphs. It runs whole batches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtforge.core import tensors
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.tensors import Arrays, Shape
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt.launch import Launcher
from trtforge.runtime.tensorrt.plan import Plan


class Buffer:
    """One tensor's memory on the device and, pinned, on the host."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.shape: Shape = ()
        self.size = 0
        self.device, self.host = cuda.DeviceMemory(0), cuda.PinnedMemory(0)

    def reserve(self, size: int) -> None:
        """Grow to at least this many bytes."""
        if size > self.host.bytes.size:
            self.device, self.host = cuda.DeviceMemory(size), cuda.PinnedMemory(size)

    def reshape(self, shape: Shape) -> None:
        """Hold a tensor of this shape."""
        self.shape, self.size = shape, tensors.byte_size(self.dtype, shape)
        self.reserve(self.size)


@dataclass
class EngineCall:
    """All that it takes to repeat one run of one engine."""

    plan: Plan
    feed: Arrays
    profile: int = 0


class Runner:
    """Runs one engine on whole batches."""

    def __init__(self, plan: Plan, profile: int = 0) -> None:
        self.plan = plan
        cuda.activate(plan.device)
        self.stream = cuda.Stream()
        self.launcher = Launcher(plan, self.stream, profile)
        self.context, self._profile = self.launcher.context, profile
        self.inputs = {name: Buffer(dtype) for name, dtype in plan.inputs.items()}
        self.outputs = {name: Buffer(dtype) for name, dtype in plan.outputs.items()}
        self._shapes: Mapping[str, Shape] | None = None
        self._allocators: dict[str, Any] = {}

    @property
    def device_bytes(self) -> int:
        """Activations and input and output buffers. The weights belong to the plan."""
        buffers = (*self.inputs.values(), *self.outputs.values())
        return self.plan.engine.device_memory_size_v2 + sum(b.device.size for b in buffers)

    @property
    def is_bound(self) -> bool:
        """Whether it has been given inputs."""
        return self._shapes is not None

    def is_bound_to(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether inputs of these shapes would find everything ready."""
        return shapes == self._shapes

    @property
    def has_fixed_outputs(self) -> bool:
        """Whether the shapes of the inputs decide those of all the outputs."""
        return not self._allocators

    def last_call(self) -> EngineCall:
        """The latest call of `run`."""
        feed = {
            name: tensors.read_device_bytes(buffer.host.bytes, buffer.dtype, buffer.shape)
            for name, buffer in self.inputs.items()
        }
        return EngineCall(self.plan, feed, self._profile)

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """Host arrays to host arrays. `poison` is a byte to fill the outputs with first."""
        cuda.activate(self.plan.device)
        self.bind({name: array.shape for name, array in feed.items()})
        self._write(feed)
        if poison is not None:
            for buffer in self.outputs.values():
                self.stream.fill(buffer.device, poison)
        self.launch(transfers=True)
        return self._on_host(self.outputs)

    def upload_steps(self, feed: Arrays) -> list[cuda.Step]:
        """The steps that copy host arrays of the bound shapes into the inputs."""
        self._write(feed)
        with self.stream.deferred() as steps:
            self._upload()
        return steps

    def launch_between(self, before: Sequence[cuda.Step], after: Sequence[cuda.Step]) -> None:
        """Queue one inference in one CUDA graph with the steps that come before and after it."""
        variant, replay = (tuple(before), tuple(after)), self.stream.replay
        self.launcher.launch(variant, lambda: replay(before), lambda: replay(after))

    def fetch(self, names: Collection[str] | None = None) -> Arrays:
        """The outputs of the last launch that had no transfers: those named, or else all."""
        buffers = self.outputs if names is None else {name: self.outputs[name] for name in names}
        self._download(buffers)
        return self._on_host(buffers)

    def _write(self, feed: Arrays) -> None:
        for name, buffer in self.inputs.items():
            tensors.write_device_bytes(feed[name], buffer.dtype, name, buffer.host.bytes)

    def _on_host(self, buffers: Mapping[str, Buffer]) -> Arrays:
        self.stream.wait()
        return {
            name: tensors.read_device_bytes(buffer.host.bytes, buffer.dtype, buffer.shape)
            for name, buffer in buffers.items()
        }

    def bind(self, shapes: Mapping[str, Shape]) -> None:
        """Set the input shapes, and size every buffer for them."""
        if shapes != self._shapes:
            with self.plan.tensorrt.turn:
                self._bind(shapes)

    def _bind(self, shapes: Mapping[str, Shape]) -> None:
        if shapes.keys() != self.inputs.keys():
            raise TrtforgeError(f"the engine takes {listed(self.inputs)}, not {listed(shapes)}.")
        self._shapes = None
        self.launcher.forget_graphs()
        for name, buffer in self.inputs.items():
            if not self.context.set_input_shape(name, shapes[name]):
                raise self.plan.tensorrt.failure(
                    f'"{name}" cannot have shape {list(shapes[name])}.'
                )
            buffer.reshape(shapes[name])
        self.plan.tensorrt.errors.clear()
        try:
            self.context.infer_shapes()
        except RuntimeError as error:
            self.plan.tensorrt.errors.append(str(error))
        if self.plan.tensorrt.errors:
            raise self.plan.tensorrt.failure(f"the engine cannot run at the shapes {dict(shapes)}.")
        for name, buffer in self.outputs.items():
            shape = tuple(self.context.get_tensor_shape(name))
            if -1 in shape:
                self.allocate_late(name)
            else:
                buffer.reshape(shape)
        for name, buffer in (self.inputs | self.outputs).items():
            if name in self._allocators:
                continue
            if not self.context.set_tensor_address(name, buffer.device.address):
                raise self.plan.tensorrt.failure(f'TensorRT refuses the address of "{name}".')
        self._shapes = dict(shapes)

    def allocate_late(self, name: str) -> None:
        """Let TensorRT size an output as it runs, because its shape depends on the data."""
        self._allocators[name] = _allocator(self.plan.tensorrt.api, self.outputs[name])
        self.context.set_output_allocator(name, self._allocators[name])
        self.launcher.launch_layer_by_layer()

    def launch(self, transfers: bool) -> None:
        """Queue one inference. With `transfers`, its inputs and outputs are the host's buffers."""
        if transfers:
            self.launcher.launch("transfers", self._upload, lambda: self._download(self.outputs))
        else:
            self.launcher.launch()

    def _upload(self) -> None:
        for buffer in self.inputs.values():
            self.stream.copy(buffer.device.address, buffer.host.address, buffer.size)

    def _download(self, buffers: Mapping[str, Buffer]) -> None:
        for buffer in buffers.values():
            self.stream.copy(buffer.host.address, buffer.device.address, buffer.size)


def _allocator(api: Any, buffer: Buffer) -> Any:
    class Allocator(api.IOutputAllocator):
        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            buffer.reserve(size)
            return buffer.device.address

        def notify_shape(self, name: str, shape: Any) -> None:
            buffer.reshape(tuple(shape))

    return Allocator()
