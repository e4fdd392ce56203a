"""Answers that have a value for each of an image's pixels, made on the GPU."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.gpu.base import GpuPostprocessor, Pending
from trtforge.tasks.modalities.images import Frame

MOST_BYTES = 2**28  # Of one batch's answers, since each execution context pins as much.
THREADS = 2**17
NEAR_TIES = 1e-4
"""The share of pixels whose two best classes may lie so close that rounding decides."""


class MapPostprocessor(GpuPostprocessor):
    """Gives each image room for an array of its own size, and copies those to the host."""

    sources = ("maps",)
    dtype: ClassVar[np.dtype]
    _room = 0

    def targets(self, frames: Sequence[Frame]) -> Sequence[int] | None:
        """One after another, in a buffer that grows."""
        sizes = (self.dtype.itemsize * frame.image[0] * frame.image[1] for frame in frames)
        *self._starts, self._size = accumulate(sizes, initial=0)
        if self._size > MOST_BYTES:
            return None
        if self._size > self._room:
            self._room = 1 << (self._size - 1).bit_length()
            self._address, self._maps = self.workspace.buffer("maps", np.uint8, (self._room,))
        return [self._address + start for start in self._starts]

    def answers(self, images: Array) -> list[Pending]:
        """Arrays `[height, width]`."""
        self.workspace.stream.copy(self._maps.ctypes.data, self._address, self._size)
        self.workspace.stream.wait()
        return [
            partial(np.asarray, np.ndarray((height, width), self.dtype, self._maps, start).copy())
            for (width, height), start in zip(images["image"].tolist(), self._starts, strict=True)
        ]


class SegmentationPostprocessor(MapPostprocessor):
    """The best class at each pixel."""

    dtype = np.dtype(np.uint16)

    def queue(self, outputs: Arrays) -> None:
        """As `GpuPostprocessor` says."""
        metadata = self.task.metadata
        planes = _planes(outputs["logits"], metadata.channels_last)
        job = self.workspace.job("MapJob", planes=planes, level=metadata.level, is_bicubic=False)
        self.launch("best_classes", THREADS, job)

    @classmethod
    def agree(cls, ours: Any, theirs: Any) -> bool:
        """As `GpuPostprocessor` says."""
        return ours.shape == theirs.shape and np.sum(ours != theirs) <= 1 + NEAR_TIES * ours.size


class DepthPostprocessor(MapPostprocessor):
    """The model's depths, resized to the image."""

    dtype = np.dtype(np.float32)

    def queue(self, outputs: Arrays) -> None:
        """As `GpuPostprocessor` says."""
        metadata = self.task.metadata
        planes = _planes(outputs["depth"], metadata.output_channels_last)
        is_bicubic = metadata.interpolation == "bicubic"
        job = self.workspace.job("MapJob", planes=planes, level=0, is_bicubic=is_bicubic)
        self.launch("resize_plane", THREADS, job)

    @classmethod
    def agree(cls, ours: Any, theirs: Any) -> bool:
        """As `GpuPostprocessor` says."""
        return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, 1e-5 * abs(theirs).max())


def _planes(output: Array, channels_last: bool) -> Array:
    """A view `[images, planes, height, width]`."""
    if output.ndim == 3:
        return output[:, None]
    return output.transpose(0, 3, 1, 2) if channels_last else output
