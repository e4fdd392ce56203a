"""JPEG files to RGB bytes on the GPU, with NVIDIA's nvJPEG: one call a batch, outside the GIL."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from trtforge.core.errors import TrtforgeError, explained
from trtforge.runtime.gpu import cuda

# The names are those of nvjpeg.h.
BACKEND_DEFAULT, BACKEND_HARDWARE = 0, 3
OUTPUT_RGBI = 5
UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # As Pillow's decoder does it.
IMAGE_FIELDS, PITCH = 8, 4  # nvjpegImage_t is four addresses, then four pitches.
ALIGNMENT = 256


class Jpeg(NamedTuple):
    """A JPEG file's bytes, with what its header says."""

    content: bytes
    width: int
    height: int
    orientation: int

    @property
    def decoded_bytes(self) -> int:
        """With the gap up to the next image."""
        return -(-3 * self.width * self.height // ALIGNMENT) * ALIGNMENT


@functools.cache
def library() -> Any:
    """From its wheel, or from a CUDA toolkit."""
    with explained("cannot load nvJPEG.", "Install trtforge-serving's extra: images."):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)


class JpegDecoder:
    """Works on one stream. It uses the GPU's JPEG hardware where there is any."""

    backends = (BACKEND_HARDWARE, BACKEND_DEFAULT)

    def __init__(self, stream: cuda.Stream) -> None:
        self._api = api = library()
        self._stream, self._pixels = stream, cuda.DeviceMemory(0)
        self._handle, self._state, flags = c_void_p(), c_void_p(), UPSAMPLING_WITH_INTERPOLATION
        for backend in self.backends:
            if not (status := api.nvjpegCreateEx(backend, None, None, flags, byref(self._handle))):
                break
        if status := status or api.nvjpegJpegStateCreate(self._handle, byref(self._state)):
            raise TrtforgeError(f"nvJPEG does not start on this GPU (status {status}).")
        cuda.free_later(self, _destroy, (self._handle, self._state))

    def decode(self, files: Sequence[Jpeg]) -> list[int | None]:
        """Where each file's pixels will be until the next call. None for one that it refuses."""
        sizes = np.array([file.decoded_bytes for file in files], np.uint64)
        if (needed := int(sizes.sum())) > self._pixels.size:
            self._pixels = cuda.DeviceMemory(1 << needed.bit_length())
        images = np.zeros((len(files), IMAGE_FIELDS), np.uint64)
        images[:, 0] = np.uint64(self._pixels.address) + sizes.cumsum() - sizes
        images[:, PITCH] = [3 * file.width for file in files]
        addresses = images[:, 0].tolist()
        # The largest first, so that the hardware's engines end together, and so that nvJPEG's
        # buffers, which it keeps for each place in a batch, soon stop growing.
        order = np.argsort(sizes)[::-1]
        if self._decode([files[at] for at in order], images[order]):
            return addresses
        return [  # One bad file fails its batch.
            address if files[1:] and self._decode([file], images[at:]) else None
            for at, (file, address) in enumerate(zip(files, addresses, strict=True))
        ]

    def _decode(self, files: Sequence[Jpeg], images: Any) -> bool:
        api, own, count = self._api, (self._handle, self._state), len(files)
        contents = (c_char_p * count)(*(file.content for file in files))
        lengths = (c_size_t * count)(*(len(file.content) for file in files))
        targets, stream = c_void_p(images.ctypes.data), c_void_p(self._stream.address)
        status = api.nvjpegDecodeBatchedInitialize(*own, count, 1, OUTPUT_RGBI)
        status = status or api.nvjpegDecodeBatched(*own, contents, lengths, targets, stream)
        self._stream.wait()  # The state's own buffers are in use until then.
        return not status


def _destroy(handles: tuple[c_void_p, c_void_p]) -> None:
    library().nvjpegJpegStateDestroy(handles[1])
    library().nvjpegDestroy(handles[0])
