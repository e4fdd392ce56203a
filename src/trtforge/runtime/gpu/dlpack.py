"""Running on tensors that are already on the GPU, exchanged through DLPack."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from trtforge.core import tensors
from trtforge.core.batching import Interface
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Shape
from trtforge.runtime.gpu import cuda
from trtforge.runtime.rows import batches
from trtforge.runtime.tensorrt.runner import Runner


@dataclass
class Tensor:
    """An output on the GPU, which other libraries take through DLPack."""

    address: int
    shape: Shape
    dtype: np.dtype
    owner: Any


def run_on_device(
    runner: Runner, feed: dict[str, Any], rows: int, interface: Interface, sizes: tuple[int, int]
) -> dict[str, Any]:
    """Tensors are copied on the GPU, because a CUDA graph holds the addresses of its buffers."""
    if not interface.separable:
        raise TrtforgeError("outputs of data-dependent shape need NumPy inputs.")
    cuda.activate(runner.plan.device)
    inputs = {name: _borrow(name, value, runner) for name, value in feed.items()}
    outputs: dict[str, Tensor] = {}
    for start, real, batch in batches(rows, interface, sizes):
        runner.bind({n: interface.inputs[n].batched(t.shape, batch) for n, t in inputs.items()})
        made = {name: _own_output(runner, name, interface, batch) for name in runner.outputs}
        outputs = outputs or {
            name: _allocate(tensor, interface.outputs[name].batch_axis, batch, rows)
            for name, tensor in made.items()
        }
        for name, source in inputs.items():
            buffer = runner.inputs[name]
            target = Tensor(buffer.device.address, buffer.shape, buffer.dtype, buffer)
            for row in range(0, batch, real):  # Real rows again, as padding.
                span = (row, batch), (start, rows), min(real, batch - row)
                _copy(runner.stream, target, source, interface.inputs[name].batch_axis, *span)
        runner.launch(transfers=False)
        for name, source in made.items():
            span = (start, rows), (0, batch), real
            _copy(runner.stream, outputs[name], source, interface.outputs[name].batch_axis, *span)
    runner.stream.wait()
    return {name: _lend(tensor) for name, tensor in outputs.items()}


def _borrow(name: str, value: Any, runner: Runner) -> Tensor:
    with explained(f'cannot read "{name}" through DLPack.', "Detach it from autograd first."):
        view = StridedMemoryView.from_dlpack(
            value, -1 if isinstance(value, np.ndarray) else runner.stream.address
        )
    if not view.is_device_accessible or view.device_id != runner.plan.device:
        raise TrtforgeError(
            f'"{name}" is not on GPU {runner.plan.device}.',
            "Put every input there, or all on the host.",
        )
    dtype, shape = runner.inputs[name].dtype, tuple(view.shape)
    packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = zip(shape, view.strides or packed, packed, strict=True)
    if view.dtype != dtype or any(size > 1 and has != wants for size, has, wants in strides):
        raise TrtforgeError(
            f'"{name}" must be contiguous {dtype}, and it is {view.dtype} with '
            f"strides {view.strides}.",
            "Convert it on the GPU first.",
        )
    return Tensor(view.ptr, shape, dtype, view)


def _own_output(runner: Runner, name: str, interface: Interface, batch: int) -> Tensor:
    buffer, port = runner.outputs[name], interface.outputs[name]
    shape = list(buffer.shape)
    if port.batch_axis is not None and port.squeezed and batch == 1:
        shape.insert(port.batch_axis, 1)
    return Tensor(buffer.device.address, tuple(shape), buffer.dtype, buffer)


def _allocate(like: Tensor, axis: int | None, batch: int, rows: int) -> Tensor:
    shape = tuple(n // batch * rows if index == axis else n for index, n in enumerate(like.shape))
    memory = cuda.DeviceMemory(tensors.byte_size(like.dtype, shape))
    return Tensor(memory.address, shape, like.dtype, memory)


def _copy(
    stream: cuda.Stream,
    target: Tensor,
    source: Tensor,
    axis: int | None,
    to: tuple[int, int],
    origin: tuple[int, int],
    count: int,
) -> None:
    """Copy `count` samples. `to` and `origin` are each a first sample and the tensor's total."""
    if axis is None:
        return stream.copy(
            target.address, source.address, tensors.byte_size(source.dtype, source.shape)
        )
    sample = tensors.byte_size(source.dtype, source.shape[axis:]) // origin[1]
    stream.copy_rows(
        target.address + to[0] * sample,
        to[1] * sample,
        source.address + origin[0] * sample,
        origin[1] * sample,
        count * sample,
        math.prod(source.shape[:axis]),
    )


def _lend(tensor: Tensor) -> Any:
    buffer = Buffer.from_handle(tensor.address, tensor.owner.size, owner=tensor.owner)
    return StridedMemoryView.from_buffer(buffer, tensor.shape, dtype=tensor.dtype)
