"""Several batches at once: a context is an execution context with its stream and pinned buffers.

While one context computes, others copy. Each is opened when it is first needed.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Arrays, Shape
from trtforge.runtime.gpu import cuda
from trtforge.runtime.program import Program
from trtforge.runtime.tensorrt.runner import Runner

# Each copies its inputs on one core, so large inputs need many.
MAX_CONTEXTS = 12
# A further context is opened only while the GPU has this many times the contexts' memory free.
SPARE = 4


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0))


class ContextPool:
    """Lends a program's execution contexts to the threads that call it."""

    def __init__(self, program: Program, sizes: tuple[int, int]) -> None:
        """Unless the program has a leading engine, its batches take turns."""
        self.program, self.interface = program, program.interface.served
        self.device = device = next((runner.plan.device for runner in program.runners), None)
        """None for the CPU."""
        self.sizes, first = sizes, program.driver.leading_engine
        if device is None and self.interface.separable and not self.interface.only_batch:
            self.sizes = 1, self.sizes[1]  # The CPU's graph needs no padding.
        self.width = min(MAX_CONTEXTS, max(2, cores())) if first else 1
        self._first, self._lock = first, threading.Lock()
        self._idle, self._unopened = [first] if first else [], self.width - 1
        self._for_shapes = 0
        self._returned, self._waiting = threading.Condition(self._lock), 0
        self._using = nullcontext() if device is None else cuda.Using(device)
        self._pool = ThreadPoolExecutor(self.width, "trtforge-lane")

    @property
    def has_runners(self) -> bool:
        """Whether there are execution contexts that a caller can borrow."""
        return self._first is not None

    @property
    def is_one_engine(self) -> bool:
        """Whether the outputs of those contexts are the model's, with no part on the host."""
        return self.program.exposed is not None

    def keep_shapes(self, count: int) -> None:
        """Let each of this many shapes keep an execution context, and so its CUDA graph."""
        with self._lock:
            self._unopened += count - self._for_shapes
            self._for_shapes = count

    def on_device(self) -> AbstractContextManager[None]:
        """Makes the model's GPU this thread's own for a while."""
        return self._using

    def run(self, feed: Arrays) -> Arrays:
        """One whole batch, from any thread."""
        if self._first is None:
            with self.turn():
                return self.program.run(feed)
        with self._using:
            runner = self._take({name: array.shape for name, array in feed.items()})
            try:
                outputs = self.program.driver.run_leading(runner, feed)
            finally:
                self._give_back(runner)
        return self.program.driver.finish(outputs)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A model that has no runners to lend, to oneself."""
        with self._lock, self._using:
            yield

    def map(self, work: Callable[[Any], Any], things: Iterable[Any]) -> Iterable[Any]:
        """Work that calls `run`, on as many threads as there are contexts."""
        return self._pool.map(work, things) if self.width > 1 else map(work, things)

    @contextmanager
    def runner(self, shapes: Mapping[str, Shape]) -> Iterator[Runner]:
        """A context to oneself, and by preference one that last ran these shapes."""
        with self._using:
            runner = self._take(shapes)
            try:
                yield runner
            finally:
                self._give_back(runner)

    def _take(self, shapes: Mapping[str, Shape]) -> Runner:
        while True:
            with self._lock:
                while not (self._idle or self._unopened):
                    self._waiting += 1
                    self._returned.wait()
                    self._waiting -= 1
                if idle := self._idle:
                    if len(idle) > 1:
                        idle.sort(key=lambda runner: runner.is_bound_to(shapes))
                    is_others = idle[-1].is_bound and not idle[-1].is_bound_to(shapes)
                    if not (self._for_shapes and self._unopened and is_others):
                        return idle.pop()
                self._unopened -= 1
            if opened := self._open():
                return opened

    def _open(self) -> Runner | None:
        """None where memory is short. The contexts that there are then do the work."""
        assert self._first
        try:
            taken = (self.width + self._for_shapes - self._unopened) * self._first.device_bytes
            if cuda.free_bytes(self._first.plan.device) > SPARE * taken:
                return Runner(self._first.plan)
        except TrtforgeError:
            pass
        return None

    def _give_back(self, runner: Runner) -> None:
        with self._lock:
            self._idle.append(runner)
            if self._waiting:
                self._returned.notify()
