"""What a task's postprocessing on the GPU is. `Task.gpu_postprocessor` names the class."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from trtforge.core.tensors import Array, Arrays, Shape, is_float
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.workspace import Workspace
from trtforge.runtime.tensorrt.runner import Buffer
from trtforge.tasks.modalities.images import Frame

BLOCK = 256
CHECKED_BY_A_THREAD = 16
PADDING = ((0, 0), (1, 1), (1, 1), (0, 0), math.inf, 0, 0, 0, 0)
"""The `struct Image` of a row that holds no image."""
Pending = Callable[[], Any]
"""Makes one plain answer from arrays of its own. It is called as the caller takes that answer:
lists and dicts that waited in a queue would cost more in garbage collection than in the making."""


class GpuPostprocessor:
    """Turns an engine's outputs into answers with kernels, so that only answers are copied.

    There is one for each execution context. A subclass writes `queue`, `answers` and `agree`, and
    must give what its task's `answers_from` gives.
    """

    sources: ClassVar[tuple[str, ...]] = ()
    """Its files in `runtime/gpu`, without `.cu`. They may use all that `outputs.cu` defines."""

    def __init__(self, task: Any, stream: cuda.Stream, device: int) -> None:
        self.task, self.workspace = task, Workspace(self.sources, stream, device)
        self._bound: Any = None

    def queue(self, outputs: Arrays) -> None:
        """Queue the kernels for a batch. They are captured, so this runs once for each shape.

        `outputs` are the workspace's stand-ins, by their role.
        """
        raise NotImplementedError

    def answers(self, images: Array) -> list[Pending] | None:
        """The answers, once the kernels have run, from the real rows' `struct Image`.

        With None, the NumPy form makes them.
        """
        raise NotImplementedError

    def targets(self, frames: Sequence[Frame]) -> Sequence[int] | None:
        """Where on the GPU each image's answer goes, if it has a value for each pixel.

        With None, the NumPy form answers this batch.
        """
        return [0] * len(frames)

    def threshold(self, min_score: float | None) -> float:
        """The score from which entries are served, for a call's `min_score`."""
        return 0

    @classmethod
    def agree(cls, ours: Any, theirs: Any) -> bool:
        """Whether its answer and the NumPy form's differ by no more than rounding explains."""
        raise NotImplementedError

    def launch(self, kernel: str, threads: int, job: int, *others: int, block: int = BLOCK) -> None:
        """Queue a kernel with at least so many threads for each image."""
        arguments = job, self._images_address, *others
        self.workspace.launch(kernel, max(1, threads), self.batch, *arguments, block=block)

    def steps(
        self,
        outputs: Mapping[str, Buffer],
        frames: Sequence[Frame],
        min_scores: Sequence[float | None],
    ) -> list[cuda.Step]:
        """The steps that follow the engine for one batch. There are none if it cannot be done."""
        read = {role: outputs[name] for role, name in self.task.preprocessing.outputs.items()}
        if _places(read) != self._bound:
            self._bind(read)
        if (targets := self.targets(frames)) is None:
            return []
        self._images[:] = [
            (*frame, self.threshold(min_score), target, 0, 0, 0)
            for frame, min_score, target in zip(frames, min_scores, targets, strict=True)
        ] + [PADDING] * (self.batch - len(frames))
        self._count = len(frames)
        return self._steps

    def collect(self) -> list[Pending] | None:
        """Wait for the steps, and return the answers. With None, the NumPy form makes them."""
        self.workspace.stream.wait()
        images = self._results[: self._count]
        return None if any(images["not_finite"].tolist()) else self.answers(images)

    def repeat(self) -> list[Pending] | None:
        """Queue the kernels anew for the same batch, as after making more room, and `collect`."""
        self._bind(self._read)
        self.workspace.stream.replay(self._steps)
        return self.collect()

    def _bind(self, read: Mapping[str, Buffer]) -> None:
        self._bound, self._read = None, read
        workspace, record = self.workspace, self.workspace.struct("Image")
        outputs = workspace.stand_ins(read)
        self.batch = len(next(iter(outputs.values())))
        self._images_address, self._images = workspace.buffer("images", record, (self.batch,))
        # The results have their own place on the host, so that the steps can be run again.
        _, self._results = workspace.buffer("results", record, (self.batch,))
        size = self._images.nbytes
        with workspace.stream.deferred() as self._steps:
            workspace.stream.copy(self._images_address, self._images.ctypes.data, size)
            for role, array in outputs.items():
                if is_float(array.dtype) and array.size:
                    job = workspace.job("FiniteJob", role, values=array.reshape(self.batch, -1))
                    self.launch("flag_not_finite", array[0].size // CHECKED_BY_A_THREAD, job)
            self.queue(outputs)
            workspace.stream.copy(self._results.ctypes.data, self._images_address, size)
        self._bound = _places(read)


def _places(buffers: Mapping[str, Buffer]) -> list[tuple[int, Shape]]:
    return [(buffer.device.address, buffer.shape) for buffer in buffers.values()]
