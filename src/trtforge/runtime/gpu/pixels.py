"""Images whose pixels are on a GPU: a caller's tensors, and the frames of a video."""

import functools
from typing import Any, Self

import numpy as np

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Array
from trtforge.runtime.gpu import cuda, kernels

DLPACK_CUDA = 2


def is_on_gpu(value: Any) -> bool:
    """Whether a value is a tensor in a GPU's memory, of any library that has DLPack."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA


@functools.cache
def intake(device: int) -> cuda.Stream:
    """The stream that waits for images' producers. Once it is idle, the pixels are whole."""
    with cuda.Using(device):
        return cuda.Stream()


class GpuImage:
    """Packed uint8 RGB pixels `[height, width, 3]` on a GPU.

    Other libraries take them through DLPack, and `np.asarray` copies them to the host.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, address: int, width: int, height: int, device: int, owner: Any) -> None:
        """`owner` keeps the memory alive."""
        self.address, self.width, self.height = address, width, height
        self.device, self._owner = device, owner

    @classmethod
    def empty(cls, width: int, height: int, device: int) -> Self:
        """An image in memory of its own, for work on the `intake` stream to fill."""
        with cuda.Using(device):
            memory = cuda.PooledMemory(3 * width * height, intake(device))
        return cls(memory.address, width, height, device, memory)

    @property
    def shape(self) -> tuple[int, int, int]:
        """As an array's."""
        return self.height, self.width, 3

    def fill(self, kernel: str, source: tuple[int, ...], *arguments: int) -> None:
        """Write the pixels with one of the kernels in `pixels.cu`, and wait for it."""
        stream, pixels = intake(self.device), self.width * self.height
        with cuda.Using(self.device):
            loaded = kernels.load(("pixels",), self.device)
            loaded.launch(kernel, stream, pixels, 1, *source, self.address, *arguments)
            stream.wait()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        pixels, stream = np.empty(self.shape, np.uint8), intake(self.device)
        with cuda.Using(self.device):
            stream.copy(pixels.ctypes.data, self.address, pixels.nbytes)
            stream.wait()
        return pixels.astype(dtype or np.uint8, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device

    def __dlpack__(self, **options: Any) -> Any:
        from cuda.core import Buffer
        from cuda.core.utils import StridedMemoryView

        with cuda.Using(self.device):
            intake(self.device).wait()
            memory = Buffer.from_handle(self.address, 3 * self.width * self.height, owner=self)
            view = StridedMemoryView.from_buffer(memory, self.shape, dtype=self.dtype)
            return view.__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<{self.width} x {self.height} RGB image on GPU {self.device}>"


def borrow_image(tensor: Any, copy: bool) -> GpuImage:
    """A caller's tensor as an image. Without `copy`, packed RGB pixels stay where they are.

    Call this on the caller's thread: a library's current stream belongs to a thread.
    """
    if isinstance(tensor, GpuImage):
        return tensor
    from cuda.core.utils import StridedMemoryView

    device = int(tensor.__dlpack_device__()[1])
    with (
        explained("cannot read the tensor through DLPack.", "Detach it from autograd first."),
        cuda.Using(device),
    ):
        view = StridedMemoryView.from_dlpack(tensor, intake(device).address)
    shape = tuple(view.shape)
    if view.dtype != np.uint8 or len(shape) < 2 or shape[2:] not in ((), (1,), (3,)) or 0 in shape:
        raise TrtforgeError(
            f"an image's tensor is {view.dtype} {list(shape)}.",
            "Give uint8 RGB pixels, as [height, width, 3]. For channels first, permute the axes.",
        )
    (height, width), channels = shape[:2], shape[2] if shape[2:] else 1
    strides = tuple(view.strides or (width * channels, channels, 1))
    steps = (*strides[:2], strides[2] if channels == 3 else 0)
    if steps == (3 * width, 3, 1) and not copy:
        return GpuImage(view.ptr, width, height, device, (view, tensor))
    image = GpuImage.empty(width, height, device)
    image.fill("pack_pixels", (view.ptr, *steps), width, height)
    return image
