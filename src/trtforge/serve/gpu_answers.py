"""An engine's launch with its task's postprocessing behind it, so that only answers are copied."""

from collections.abc import Sequence

from trtforge.core import tensors
from trtforge.core.errors import UnsupportedError
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt.runner import Buffer, Runner
from trtforge.tasks.gpu.base import GpuPostprocessor, Pending
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.task import Task


class GpuAnswers:
    """Keeps a task's GPU postprocessor for each execution context of a model."""

    def __init__(self, contexts: ContextPool, task: Task) -> None:
        # A subclass may read the outputs in its own way, so the choice is never inherited.
        kind = task.gpu_postprocessor() if "gpu_postprocessor" in vars(type(task)) else None
        if kind is None:
            raise UnsupportedError("This task has no postprocessing on the GPU.")
        ports = [contexts.interface.outputs[name] for name in task.preprocessing.outputs.values()]
        if not contexts.has_runners or any(
            (port.batch_axis, port.rows) != (0, 1) or port.squeezed for port in ports
        ):
            raise UnsupportedError("The GPU postprocesses only outputs with a row for each image.")
        self._contexts, self._task, self.kind = contexts, task, kind
        self._postprocessors: dict[Runner, GpuPostprocessor] = {}
        self._uploaded: dict[Runner, dict[str, Buffer]] = {}
        with contexts.runner({}) as runner:  # Whatever is missing shows now.
            self._postprocessor_of(runner)

    def run(
        self,
        runner: Runner,
        before: Sequence[cuda.Step],
        frames: Sequence[Frame],
        min_scores: Sequence[float | None],
    ) -> list[Pending] | None:
        """Launch the engine after `before`. With None, its outputs are left to the NumPy form."""
        if not (self._contexts.is_one_engine and runner.has_fixed_outputs):
            runner.launch_between(before, [])
            return self.after_launch(runner, frames, min_scores)
        postprocessor = self._postprocessor_of(runner)
        steps = postprocessor.steps(runner.outputs, frames, min_scores)
        runner.launch_between(before, steps)
        return postprocessor.collect() if steps else None

    def after_launch(
        self, runner: Runner, frames: Sequence[Frame], min_scores: Sequence[float | None]
    ) -> list[Pending] | None:
        """The same for an engine that has been launched. Any parts on the host run first."""
        postprocessor = self._postprocessor_of(runner)
        outputs = runner.outputs | self._run_host_parts(runner)
        runner.stream.replay(steps := postprocessor.steps(outputs, frames, min_scores))
        return postprocessor.collect() if steps else None

    def _run_host_parts(self, runner: Runner) -> dict[str, Buffer]:
        """What they make goes back to the GPU. Outputs that they do not read never leave it."""
        driver, buffers = self._contexts.program.driver, self._uploaded.setdefault(runner, {})
        made = driver.finish(driver.collect(runner, ()))
        for name in {*self._task.preprocessing.outputs.values()} - runner.outputs.keys():
            buffer = buffers.get(name) or buffers.setdefault(name, Buffer(made[name].dtype))
            buffer.reshape(made[name].shape)
            tensors.write_device_bytes(made[name], buffer.dtype, name, buffer.host.bytes)
            runner.stream.copy(buffer.device.address, buffer.host.address, buffer.size)
        return buffers

    def _postprocessor_of(self, runner: Runner) -> GpuPostprocessor:
        if runner not in self._postprocessors:
            self._postprocessors[runner] = self.kind(self._task, runner.stream, runner.plan.device)
        return self._postprocessors[runner]
