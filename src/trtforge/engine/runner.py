"""One execution context with its stream, buffers and CUDA graphs. It runs whole batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtforge import tensors
from trtforge.engine import cuda
from trtforge.engine.plan import Plan
from trtforge.errors import TrtforgeError, listed
from trtforge.tensors import Arrays, Shape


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


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        cuda.activate(plan.device)
        self.context = plan.new_context()
        self.stream = cuda.Stream()
        self.inputs = {name: Buffer(dtype) for name, dtype in plan.inputs.items()}
        self.outputs = {name: Buffer(dtype) for name, dtype in plan.outputs.items()}
        self._shapes: Mapping[str, Shape] | None = None
        self._allocators: dict[str, Any] = {}
        self._graphs: dict[bool, cuda.Graph | None] = {}
        self._warm = False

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
    def uses_graph(self) -> bool:
        """Whether a launch has been captured as a CUDA graph."""
        return any(self._graphs.values())

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """Host arrays to host arrays. `poison` is a byte to fill the outputs with first."""
        cuda.activate(self.plan.device)
        self.bind({name: array.shape for name, array in feed.items()})
        for name, buffer in self.inputs.items():
            tensors.write_device_bytes(feed[name], buffer.dtype, name, buffer.host.bytes)
        if poison is not None:
            for buffer in self.outputs.values():
                self.stream.fill(buffer.device, poison)
        self.launch(transfers=True)
        return self._outputs_on_host()

    def fetch(self) -> Arrays:
        """The outputs of the last launch that had no transfers."""
        for buffer in self.outputs.values():
            self.stream.copy(buffer.host.address, buffer.device.address, buffer.size)
        return self._outputs_on_host()

    def _outputs_on_host(self) -> Arrays:
        self.stream.wait()
        return {
            name: tensors.read_device_bytes(buffer.host.bytes, buffer.dtype, buffer.shape)
            for name, buffer in self.outputs.items()
        }

    def bind(self, shapes: Mapping[str, Shape]) -> None:
        """Set the input shapes, and size every buffer for them."""
        if shapes != self._shapes:
            with self.plan.tensorrt.turn:
                self._bind(shapes)

    def _bind(self, shapes: Mapping[str, Shape]) -> None:
        if shapes.keys() != self.inputs.keys():
            raise TrtforgeError(f"the engine takes {listed(self.inputs)}, not {listed(shapes)}.")
        self._shapes, self._graphs, self._warm = None, {}, False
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
        self._point_at({})
        self._shapes = dict(shapes)

    def allocate_late(self, name: str) -> None:
        """Let TensorRT size an output as it runs, because its shape depends on the data."""
        self._allocators[name] = _allocator(self.plan.tensorrt.api, self.outputs[name])
        self.context.set_output_allocator(name, self._allocators[name])

    def launch(self, transfers: bool) -> None:
        """Queue one inference: as a CUDA graph, from the second time that these shapes run."""
        if self._warm and not self._allocators and transfers not in self._graphs:
            # Trying is the test: `is_stream_capturable` says no for engines that capture well.
            with self.plan.tensorrt.turn:
                self._graphs[transfers] = self.stream.capture(lambda: self._enqueue(transfers))
                self.plan.tensorrt.errors.clear()
        if graph := self._graphs.get(transfers):
            self.stream.launch(graph)
        else:
            self.enqueue(transfers)

    def enqueue(self, transfers: bool = False) -> None:
        """Queue one inference, layer by layer."""
        with self.plan.tensorrt.turn:
            if not self._enqueue(transfers):
                raise self.plan.tensorrt.failure("TensorRT cannot run the engine.")
        self._warm = True

    def enqueue_on(self, addresses: Mapping[str, int]) -> None:
        """Queue one inference on the caller's device memory, for the tensors that it names."""
        self._graphs = {}
        try:
            self._point_at(addresses)
            self.enqueue()
        finally:
            self._point_at({})
            self._warm = False

    def _point_at(self, addresses: Mapping[str, int]) -> None:
        for name, buffer in (self.inputs | self.outputs).items():
            if name in self._allocators:
                continue
            if not self.context.set_tensor_address(
                name, addresses.get(name, buffer.device.address)
            ):
                raise self.plan.tensorrt.failure(f'TensorRT refuses the address of "{name}".')

    def _enqueue(self, transfers: bool) -> bool:
        for buffer in self.inputs.values() if transfers else ():
            self.stream.copy(buffer.device.address, buffer.host.address, buffer.size)
        if not self.context.execute_async_v3(self.stream.address):
            return False
        for buffer in self.outputs.values() if transfers else ():
            self.stream.copy(buffer.host.address, buffer.device.address, buffer.size)
        return True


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
