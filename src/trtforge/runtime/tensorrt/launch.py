"""The safe launch: the only place where an engine is queued on the GPU.

A plain `execute_async_v3` lets neighbouring kernels overlap, and on a busy GPU that gives wrong
outputs now and then. So an engine runs as a CUDA graph whose edges are all full dependencies. One
that cannot be captured runs under a profiler, whose events between the layers keep them apart.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any

from trtforge.core import tensors
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt.plan import Plan


def _nothing() -> None:
    """Queues no work."""


class Launcher:
    """An execution context with its stream and its CUDA graphs."""

    def __init__(self, plan: Plan, stream: cuda.Stream, profile: int = 0) -> None:
        """`profile` is the number of the engine's optimisation profile to use."""
        self.plan, self.stream, self.context = plan, stream, plan.new_context()
        if profile and not self.context.set_optimization_profile_async(profile, stream.address):
            raise plan.tensorrt.failure(f"the engine has no optimisation profile {profile}.")
        self._graphs: dict[Hashable, cuda.Graph] = {}
        self._profiler: Any = None
        self._unfused: dict[str, cuda.DeviceMemory] = {}
        if plan.ragged:  # Nearly every call has new shapes, and would need a new graph.
            self.launch_layer_by_layer()

    @property
    def uses_graph(self) -> bool:
        """Whether a launch has been captured as a CUDA graph."""
        return bool(self._graphs)

    @property
    def programmatic_edges(self) -> int | None:
        """At how many places a plain launch would overlap two kernels. None if it is not known."""
        return max((graph.programmatic_edges for graph in self._graphs.values()), default=None)

    def forget_graphs(self) -> None:
        """Call this when a shape or an address changes, since a graph holds the old ones."""
        self._graphs = {}

    def launch(
        self,
        variant: Hashable = None,
        before: Callable[[], None] = _nothing,
        after: Callable[[], None] = _nothing,
    ) -> None:
        """Queue one inference, between the work that `before` and `after` queue.

        That work becomes part of the graph, so each pair of them needs its own `variant`.
        """
        if graph := self._graphs.get(variant):
            return self.stream.launch(graph)

        def enqueue() -> bool:
            before()
            if queued := self.context.execute_async_v3(self.stream.address):
                after()
            return queued

        tensorrt = self.plan.tensorrt
        with tensorrt.turn:
            self._place_unfused_outputs()
            if not (self._profiler or self._graphs):
                # TensorRT finishes setting up for new shapes in a run that cannot be captured.
                # The outputs of that run are overwritten before anyone reads them.
                started = time.perf_counter()
                self._run(enqueue)
                self.plan.note_first_run(time.perf_counter() - started)
            if not self._profiler and (graph := self.stream.capture(enqueue)):
                self._graphs[variant] = graph
                return self.stream.launch(graph)
            # Trying is the test: `is_stream_capturable` says no for engines that capture well.
            tensorrt.errors.clear()
            if not self._profiler:
                self.launch_layer_by_layer()
            self._run(enqueue)

    def launch_on(self, stream: int) -> None:
        """Queue one inference in the order of a caller's stream, which is given by its address."""
        if graph := self._graphs.get(None):
            return graph.launch(stream)
        # The default stream cannot be captured, so this is done on the launcher's own.
        cuda.queue_wait(self.stream.address, stream)
        self.launch()
        cuda.queue_wait(stream, self.stream.address)

    def launch_layer_by_layer(self, report: Callable[[str, float], None] | None = None) -> None:
        """From now on use no graph. `report` gets each layer's name and milliseconds."""

        class Profiler(self.plan.tensorrt.api.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                if report:
                    report(name, ms)

        self.forget_graphs()
        self.context.profiler = self._profiler = Profiler()
        self.context.enqueue_emits_profile = report is not None  # Reporting waits for the GPU.

    def _place_unfused_outputs(self) -> None:
        for name, dtype in self.plan.unfused.items():
            size = tensors.byte_size(dtype, self.context.get_tensor_shape(name))
            if name not in self._unfused or self._unfused[name].size < size:
                self._unfused[name] = cuda.DeviceMemory(size)
                self.context.set_tensor_address(name, self._unfused[name].address)

    def _run(self, enqueue: Callable[[], bool]) -> None:
        if not enqueue():
            raise self.plan.tensorrt.failure("TensorRT cannot run the engine.")
