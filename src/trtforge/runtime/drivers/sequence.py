"""The driver of a split model, whose engines and host parts run one after another."""

import functools
import statistics
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtforge.core.batching import DriverRecord, Interface, join
from trtforge.core.samples import Sample
from trtforge.core.tensors import Arrays, cast_exactly
from trtforge.runtime.drivers.base import Clock, Driver, HostTimes

if TYPE_CHECKING:
    from trtforge.runtime.tensorrt.runner import Runner


class SequenceDriver(Driver):
    """Gives each part what the caller and the earlier parts made."""

    is_in_the_graph = True

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """The model's outputs, and the handoffs that validation looks at."""
        return self._run(feed, poison, [])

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

    @functools.cached_property
    def read_after_engine(self) -> Collection[str]:
        """As `Driver` says."""
        read = {name for graph in self.graphs[1:] for name in graph.inputs}
        return [name for name in self.interface.parts[0].outputs if name in read]

    def finish(self, outputs: Arrays) -> Arrays:
        """Run the host's parts."""
        for graph in self.graphs[1:]:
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
        runs = clock(lambda: self._run(feed, None, seconds))
        parts = [1000 * statistics.median(seconds[part::count]) for part in range(count)]
        return HostTimes(runs, parts_ms=parts)

    def _run(self, feed: Arrays, poison: int | None, seconds: list[float]) -> Arrays:
        ports = self.interface.inputs
        known = {n: cast_exactly(array, np.dtype(ports[n].dtype), n) for n, array in feed.items()}
        for graph in self.graphs:
            started = time.perf_counter()
            known |= graph.run({name: known[name] for name in graph.inputs}, poison)
            seconds.append(time.perf_counter() - started)
        return {name: known[name] for name in (*self.interface.outputs, *self.interface.handoffs)}
