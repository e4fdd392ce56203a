"""Steps on the GPU. Each is one CUDA graph launch, and only its tokens come back to the host.

There are two copies of the state. A step reads one and writes the other, so nothing is copied
between steps, and the host can queue a step before it has read the last one's tokens.
"""

import functools
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtforge.core import tensors
from trtforge.core.tensors import Array, Arrays, Shape
from trtforge.runtime.drivers.loop import record as names
from trtforge.runtime.drivers.loop.record import CHOICE, HISTORY, SLOTS, Loop, following
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt.launch import Launcher
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.runner import EngineCall

BATCH_SIZES_KEPT = 4


@dataclass
class Tensor:
    """A tensor in GPU memory, with pinned memory to copy it through."""

    dtype: np.dtype
    shape: Shape

    def __post_init__(self) -> None:
        self.size = tensors.byte_size(self.dtype, self.shape)
        self.device = cuda.DeviceMemory(self.size)

    @functools.cached_property
    def host(self) -> cuda.PinnedMemory:
        """Made only for the tensors that travel."""
        return cuda.PinnedMemory(self.size)

    def upload(self, name: str, array: Array, stream: cuda.Stream) -> None:
        """Queue a copy to the device."""
        tensors.write_device_bytes(array, self.dtype, name, self.host.bytes)
        stream.copy(self.device.address, self.host.address, self.size)

    def download(self, stream: cuda.Stream) -> None:
        """Queue a copy to the host."""
        stream.copy(self.host.address, self.device.address, self.size)

    def read(self) -> Array:
        """The values that were downloaded last."""
        return tensors.read_device_bytes(self.host.bytes, self.dtype, self.shape)


class Call:
    """An execution context that always reads and writes the same tensors."""

    def __init__(
        self, plan: Plan, profile: int, bound: Mapping[str, Tensor], stream: cuda.Stream
    ) -> None:
        self.plan, self.profile, self.bound, self.stream = plan, profile, bound, stream
        self.launcher, self.done = Launcher(plan, stream, profile), cuda.Event()
        context, fits = self.launcher.context, True
        for name in plan.inputs:
            fits &= context.set_input_shape(name, bound[name].shape)
        for name in plan.inputs | plan.outputs:
            fits &= tuple(context.get_tensor_shape(name)) == tuple(bound[name].shape)
            fits &= context.set_tensor_address(name, bound[name].device.address)
        if not fits:
            raise plan.tensorrt.failure("TensorRT cannot run a part of the loop.")
        self.launch()  # The first launch compiles kernels and captures the graph.
        stream.wait()

    def launch(self, transfers: bool = False) -> None:
        """Queue it. It takes what `Runner.launch` does, so that either can be timed."""
        self.launcher.launch(after=self._download_choice)

    def last_call(self) -> EngineCall:
        """A call on what its input tensors hold now."""
        for name in self.plan.inputs:
            self.bound[name].download(self.stream)
        self.stream.wait()
        feed = {name: self.bound[name].read() for name in self.plan.inputs}
        return EngineCall(self.plan, feed, self.profile)

    def _download_choice(self) -> None:
        if CHOICE in self.plan.outputs:
            self.bound[CHOICE].download(self.stream)


class Batch:
    """The memory and the calls for one batch size."""

    def __init__(self, loop: Loop, plans: Sequence[Plan], given: Mapping[str, Shape]) -> None:
        *encoders, step = plans
        self.stream, rows = cuda.Stream(), given[HISTORY][0]
        shapes = {**given, SLOTS: (1,), CHOICE: (rows,), names.SCORES: (rows, loop.vocabulary)}
        shapes[names.STEP_LOGITS] = rows, 1, loop.vocabulary
        shapes |= {name: (rows, *each[1:]) for name, each in (loop.caches | loop.encoded).items()}
        types = {n: dtype for plan in plans for n, dtype in (plan.inputs | plan.outputs).items()}

        def made(name: str, shape: Shape | None = None) -> Tensor:
            tensor = Tensor(types[name], shape or shapes[name])
            self.stream.fill(tensor.device, 0)
            return tensor

        sided = [*loop.state, CHOICE, names.SCORES, names.STEP_LOGITS]
        held = {name: made(name) for name in shapes if name in types and name not in sided}
        self.sides = [{name: made(name) for name in sided} for _ in range(2)]

        def between(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> dict[str, Tensor]:
            state = {name: old[name] for name in loop.state}
            return held | dict(new) | state | {following(name): new[name] for name in loop.state}

        even, odd = between(*self.sides), between(*self.sides[::-1])
        last_profile = step.engine.num_optimization_profiles - 1
        self.encoders = [Call(plan, 0, held, self.stream) for plan in encoders]
        self.steps = [Call(step, last_profile, bound, self.stream) for bound in (even, odd)]
        self.first = self.steps[0]
        if loop.prompt > 1:
            self.first = Call(step, 0, even | {SLOTS: made(SLOTS, (loop.prompt,))}, self.stream)
        self._caches = [self.sides[0][name].device for name in loop.caches]
        self._emptying = self.stream.capture(self._empty)

    def begin(self, start: Arrays) -> None:
        """Queue all that comes before the first step."""
        self.stream.wait()  # The last item's loop may have left a step running.
        for name, array in start.items():
            if name in self.first.bound:
                self.first.bound[name].upload(name, array, self.stream)
        if self._emptying:
            self.stream.launch(self._emptying)
        else:
            self._empty()
        for call in self.encoders:
            call.launch()

    def call(self, number: int) -> Call:
        """That of a step."""
        return self.steps[number % 2] if number else self.first

    def _empty(self) -> bool:
        """A mask hides an old value, but not one that is infinite."""
        for memory in self._caches:
            self.stream.fill(memory, 0)
        return True


class DeviceSteps:
    """Runs a loop's engines, and keeps their state on the GPU."""

    def __init__(self, loop: Loop, plans: Sequence[Plan]) -> None:
        self.loop, self.plans = loop, plans
        self._batches: dict[int, Batch] = {}

    def batch(self, start: Arrays) -> Batch:
        """Made on first use, which compiles kernels."""
        rows = len(start[HISTORY])
        found = self._batches.pop(rows, None)
        for oldest in list(self._batches)[: 1 - BATCH_SIZES_KEPT]:
            del self._batches[oldest]
        shapes = {name: array.shape for name, array in start.items()}
        self._batches[rows] = found or Batch(self.loop, self.plans, shapes)
        return self._batches[rows]

    @property
    def last_step(self) -> Call:
        """One that can be launched again and again, of the batch size that ran last."""
        return next(reversed(self._batches.values())).steps[0]

    def last_calls(self) -> list[EngineCall]:
        """One for each encoder, the prefill and the decode step, of the batch that ran last."""
        batch = next(reversed(self._batches.values()))
        calls = dict.fromkeys([*batch.encoders, batch.first, batch.steps[0]])
        return [call.last_call() for call in calls]

    def run(
        self, start: Arrays, count: int, wanted: Sequence[str], edited: bool = False
    ) -> Generator[Arrays, None, None]:
        """As `Steps` says."""
        batch = self.batch(start)

        def queue(number: int) -> None:
            call = batch.call(number)
            if edited and number:
                call.bound[HISTORY].upload(HISTORY, start[HISTORY], batch.stream)
            call.launch()
            for name in (name for name in wanted if name != CHOICE):
                call.bound[name].download(batch.stream)
            batch.stream.record(call.done)

        batch.begin(start)
        queued = 0
        try:
            for number in range(count):
                while queued < min(count, number + (1 if edited else 2)):
                    queue(queued)
                    queued += 1
                (call := batch.call(number)).done.wait()
                yield {name: call.bound[name].read() for name in wanted}
        finally:
            batch.stream.wait()
