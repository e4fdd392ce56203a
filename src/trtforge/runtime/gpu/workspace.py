"""The kernels of some `.cu` files on one stream, with the memory and the structs that they take."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtforge.core.errors import UnsupportedError
from trtforge.core.tensors import Array, Arrays, Shape
from trtforge.runtime.gpu import cuda, kernels
from trtforge.runtime.tensorrt.runner import Buffer

# The numbers of `enum Type` in outputs.cu.
TYPES = {
    "float32": 0, "float16": 1, "bfloat16": 2, "int64": 3, "int32": 4, "int8": 5, "uint8": 6,
    "bool": 6,
}  # fmt: skip
AXES = 4


@functools.cache
def struct_type(sources: tuple[str, ...], name: str) -> np.dtype:
    """NumPy's type for a struct in those files, each of whose fields is a struct or has 8 bytes."""
    code = re.sub("//.*", "", kernels.read_source(*sources))
    (body,) = re.findall(rf"struct {name} \{{(.*?)\}};", code, re.DOTALL)
    fields = []
    for kind, field, length in re.findall(r"(\w+\*?) (\w+)(?:\[(\d+)\])?;", body):
        is_integer = kind in ("Long", "Word") or kind.endswith("*")
        dtype = "i8" if is_integer else "f8" if kind == "double" else struct_type(sources, kind)
        fields.append((field, dtype, (int(length),) if length else ()))
    return np.dtype(fields)


def host_view(buffer: Buffer) -> Array:
    """A buffer's pinned memory as an array, which is no copy."""
    return buffer.host.bytes[: buffer.size].view(buffer.dtype).reshape(buffer.shape)


class Workspace:
    """Lends memory by name, and launches kernels that take a job and the batch's images."""

    def __init__(self, sources: tuple[str, ...], stream: cuda.Stream, device: int) -> None:
        self.stream, self._sources = stream, ("outputs", *sources)
        self._kernels = kernels.load(self._sources, device)
        self._scratch: dict[str, cuda.DeviceMemory] = {}
        self._buffers: dict[str, Buffer] = {}
        self._outputs: list[Buffer] = []

    def struct(self, name: str) -> np.dtype:
        """NumPy's type for one of the kernels' structs."""
        return struct_type(self._sources, name)

    def stand_ins(self, outputs: Mapping[str, Buffer]) -> Arrays:
        """An array for each output, whose views `job` takes for views of the GPU's tensor.

        They lie in the outputs' pinned memory, so their values mean nothing.
        """
        for name, buffer in outputs.items():
            if buffer.dtype.name not in TYPES:
                raise UnsupportedError(
                    f'The kernels cannot read "{name}", which is {buffer.dtype}.'
                )
        self._outputs = list(outputs.values())
        return {name: host_view(buffer) for name, buffer in outputs.items()}

    def scratch(self, name: str, size: int) -> int:
        """The address of at least so many bytes on the GPU."""
        if name not in self._scratch or self._scratch[name].size < size:
            self._scratch[name] = cuda.DeviceMemory(size)
        return self._scratch[name].address

    def buffer(self, name: str, dtype: Any, shape: Shape) -> tuple[int, Array]:
        """The address of an array on the GPU, and its pinned twin on the host."""
        buffer = self._buffers.get(name) or self._buffers.setdefault(name, Buffer(np.dtype("u1")))
        buffer.reshape((np.dtype(dtype).itemsize * int(np.prod(shape)),))
        return buffer.device.address, host_view(buffer).view(dtype).reshape(shape)

    def job(self, struct: str, name: str = "", /, **fields: Any) -> int:
        """Queue the upload of a struct, and return its address. `name` tells several apart."""
        address, job = self.buffer(struct + name, dtype := self.struct(struct), (1,))
        assert fields.keys() == set(dtype.names or ()), fields.keys() ^ set(dtype.names or ())
        for field, value in fields.items():
            job[field][0] = self._tensor(value) if dtype[field].names else value
        self.stream.copy(address, job.ctypes.data, job.nbytes)
        return address

    def launch(self, kernel: str, threads: int, rows: int, *arguments: int, block: int) -> None:
        """As `Kernels.launch`, on this stream."""
        self._kernels.launch(kernel, self.stream, threads, rows, *arguments, block=block)

    def _tensor(self, view: Array | None) -> tuple[Any, ...]:
        """The fields of `struct Tensor`."""
        if view is None or not view.size:
            return 0, 0, (0,) * AXES, (0,) * AXES
        start, lacking = view.ctypes.data, AXES - view.ndim
        (owner,) = (each for each in self._outputs if 0 <= start - each.host.address < each.size)
        address = owner.device.address + start - owner.host.address
        shape, steps = view.shape + (1,) * lacking, view.strides + (0,) * lacking
        return address, TYPES[view.dtype.name], shape, steps
