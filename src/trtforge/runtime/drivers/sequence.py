"""The driver of a split model, whose engines and host parts run one after another."""

import statistics
import time
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from trtforge.core.batching import DriverRecord, Interface, join
from trtforge.core.samples import Sample
from trtforge.core.tensors import Arrays, cast_exactly
from trtforge.runtime.drivers.base import Clock, Driver, HostTimes
from trtforge.runtime.gpu import cuda

if TYPE_CHECKING:
    from trtforge.runtime.tensorrt.runner import Runner


class SequenceDriver(Driver):
    """Gives each part what the caller and the earlier parts made."""

    is_in_the_graph = True

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """The model's outputs, and the handoffs that validation looks at."""
        return self._run(feed, poison, self.interface.handoffs, [])

    @property
    def leading_engine(self) -> "Runner | None":
        """The first part, if it alone reads the inputs, and the host runs all the others."""
        first, *others = self.graphs
        is_leading = (
            all(part.runs_on == "host" for part in self.interface.parts[1:])
            and {*first.inputs} == self.interface.inputs.keys()
            and all(self.interface.inputs.keys().isdisjoint(graph.inputs) for graph in others)
        )
        return first.runner if is_leading else None

    def run_leading(self, runner: "Runner", feed: Arrays) -> Arrays:
        """As `Driver` says."""
        if not self.graphs[1].kernels:
            return runner.run(feed)
        _launch(runner, feed, None)
        return self.collect(runner)

    def collect(self, runner: "Runner", names: Collection[str] | None = None) -> Arrays:
        """What the kernels make of the engine's outputs, or else those that the host reads."""
        if names is None:
            names = runner.outputs.keys() & self.interface.outputs.keys()
        kernels = self.graphs[1].kernels
        if kernels and (made := kernels.run(runner, runner.outputs)) is not None:
            return made | runner.fetch(names)
        read = {name for graph in self.graphs[1:] for name in graph.inputs}
        return runner.fetch({*names, *(read & runner.outputs.keys())})

    def finish(self, outputs: Arrays) -> Arrays:
        """Run the host's parts, unless the kernels have."""
        for graph, part in zip(self.graphs[1:], self.interface.parts[1:], strict=True):
            if part.outputs[0] not in outputs:
                outputs = outputs | graph.run({name: outputs[name] for name in graph.inputs}, None)
        return outputs

    def unsplit(self, interface: Interface) -> Interface:
        """One graph."""
        return interface.model_copy(update={"parts": [], "driver": DriverRecord()})

    def checked_parts(self, interface: Interface) -> list[int | None]:
        """Each engine, so that no selection lies between its inputs and what is compared."""
        return [number for number, part in enumerate(interface.parts) if part.runs_on == "engine"]

    def time(self, rows: Sequence[Sample], clock: Clock) -> HostTimes:
        """The whole, and each part with its transfers."""
        feed = self.interface.typed(join(self.interface.inputs, [row.arrays for row in rows]))
        seconds, count = list[float](), len(self.graphs)
        runs = clock(lambda: self._run(feed, None, (), seconds))
        parts = [1000 * statistics.median(seconds[part::count]) for part in range(count)]
        return HostTimes(runs, parts_ms=parts)

    def _run(
        self, feed: Arrays, poison: int | None, further: Collection[str], seconds: list[float]
    ) -> Arrays:
        """An engine's outputs stay on the GPU where kernels come next."""
        ports, parts = self.interface.inputs, self.interface.parts
        known = {n: cast_exactly(array, np.dtype(ports[n].dtype), n) for n, array in feed.items()}
        holders: dict[str, Runner] = {}

        def on_host(names: Collection[str]) -> Arrays:
            for name in {*names} - known.keys():
                known.update(holders[name].fetch([name]))
            return {name: known[name] for name in names}

        for graph, part, following in zip_longest(self.graphs, parts, self.graphs[1:]):
            started, made = time.perf_counter(), None
            if graph.kernels:
                given = {
                    n: holders[n].outputs[n] if n in holders else known[n] for n in graph.inputs
                }
                made = graph.kernels.run(self.runners[0], given)
            elif graph.runner and following and following.kernels and not part.ragged:
                _launch(graph.runner, on_host(graph.inputs), poison)
                graph.runner.stream.wait()
                holders, made = holders | dict.fromkeys(graph.runner.outputs, graph.runner), {}
            known |= graph.run(on_host(graph.inputs), poison) if made is None else made
            seconds.append(time.perf_counter() - started)
        return on_host([*self.interface.outputs, *further])


def _launch(runner: "Runner", feed: Arrays, poison: int | None) -> None:
    """As `Runner.run`, but the outputs stay on the GPU, and nothing waits for them."""
    cuda.activate(runner.plan.device)
    runner.bind({name: array.shape for name, array in feed.items()})
    if poison is not None:
        for buffer in runner.outputs.values():
            runner.stream.fill(buffer.device, poison)
    runner.launch_between(runner.upload_steps(feed), [])
