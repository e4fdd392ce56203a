"""What a driver is. Each is registered in `trtforge.runtime.drivers.DRIVERS`."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from trtforge.core.batching import Input, Interface, join
from trtforge.core.errors import TrtforgeError
from trtforge.core.samples import Sample
from trtforge.core.tensors import Array, Arrays, Shape
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.tensorrt.profiles import Bounds

if TYPE_CHECKING:
    from trtforge.core.records.dataset import DatasetInfo
    from trtforge.runtime.tensorrt.runner import EngineCall, Runner

Ports = dict[str, tuple[str, Shape]]
"""The type and shape of each input."""


class Clock(Protocol):
    """Times a call on the host."""

    def __call__(self, call: Callable[[], object], /, steps: int = 1) -> list[float]:
        """Time a call again and again, in milliseconds. It counts as `steps` iterations."""


@dataclass
class HostTimes:
    """A program's times on the host's clock."""

    runs_ms: list[float]
    figures: dict[str, float | None] = field(default_factory=dict)
    """The driver's own, for its `columns` of the report."""
    parts_ms: list[float] = field(default_factory=list)
    """Each part's, where the parts run one after another."""


class Driver:
    """Runs a model's graphs, and tells each stage what is particular to running them that way.

    The defaults are those of a model with one graph, so a subclass may need only `run`.
    """

    exposes_engine: ClassVar[bool] = False
    """Whether it adds nothing to one launch, so that callers may bind and time its engine."""
    is_in_the_graph: ClassVar[bool] = False
    """Whether one run of the whole exported graph gives the model's outputs."""
    is_memory_bound: ClassVar[bool] = False
    """Whether each run reads all the weights for a few rows, so that only their size matters."""
    owns_shapes: ClassVar[bool] = False
    """Whether the export fixed the sizes that `shapes` names, so that the data sets none."""
    columns: ClassVar[Mapping[str, str]] = {}
    """The report's heading for each of its figures. The key of a time ends in `_ms`."""
    validation_inputs: ClassVar[Sequence[str]] = ()
    """The graph's inputs that `complete_samples` fills, and that no caller gives."""
    checked_outputs: ClassVar[Sequence[str]] = ()
    """What a self-check compares in place of the outputs, where one tie would change those."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` are what the model's source recorded for this driver."""
        self.options = options

    # Running.

    def start(self, interface: Interface, graphs: Sequence[Graph]) -> None:
        """Take the model's graphs, one for each of its parts, which a backend has loaded."""
        self.interface, self.graphs = interface, graphs

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """The outputs of one whole batch. Each graph fills its own with `poison` first."""
        raise NotImplementedError

    @property
    def leading_engine(self) -> "Runner | None":
        """The engine that a caller may launch itself, and whose outputs `finish` takes."""
        return self.graphs[0].runner if self.exposes_engine else None

    def run_leading(self, runner: "Runner", feed: Arrays) -> Arrays:
        """Run a context of the `leading_engine` on host arrays, and return what `finish` takes."""
        return runner.run(feed)

    def collect(self, runner: "Runner", names: Collection[str] | None = None) -> Arrays:
        """What `finish` takes, from such a context that has been launched with no transfers.

        Of the model's outputs that the engine itself gives, it has `names`, or else all.
        """
        return runner.fetch(names)

    def finish(self, outputs: Arrays) -> Arrays:
        """Those outputs with what the rest of the model makes of them. Any thread may call it."""
        return outputs

    def narrowed(self, interface: Interface, given: Collection[str]) -> Interface:
        """What the model takes and gives in a call with these inputs, if some are optional."""
        return interface

    def stream(self, feed: Arrays) -> Generator[Array, None, None]:
        """Each row's next token, as soon as it is chosen."""
        raise TrtforgeError("stream_text is for a model that generates, and this one does not.")

    def sample(self, temperature: float | None, top_p: float | None, seed: int | None) -> None:
        """From now on, draw tokens by their probabilities."""
        raise TrtforgeError(
            "temperature and top_p are for a model that generates, and this one does not."
        )

    # Preparing and building.

    @classmethod
    def check_shapes(cls, keys: Collection[str], inputs: Collection[str]) -> None:
        """Refuse any key of `shapes` that has no meaning here. `inputs` are the graph's."""

    def own_interface(self, inputs: Mapping[str, Input]) -> Interface | None:
        """The model's outputs and parts. With None, they are found by running its graph."""
        return None

    def complete_samples(self, data: "DatasetInfo", folder: Path) -> None:
        """Add the `validation_inputs` to a data set, with the graphs started in fp32."""

    @property
    def carried(self) -> dict[str, str]:
        """Each input that an earlier run or part writes, with the output that it comes from."""
        return {}

    @property
    def caches(self) -> list[str]:
        """Those of them that hold attention's keys and values, in pairs."""
        return []

    @property
    def output_shapes(self) -> dict[str, Shape]:
        """The outputs whose shapes it knows better than the graph does. -1 is any size."""
        return {}

    def further_profiles(self, shapes: Mapping[str, Bounds]) -> list[dict[str, Bounds]]:
        """The other shapes that an engine with these inputs must be built for."""
        return []

    def unsplit(self, interface: Interface) -> Interface:
        """The same model for a backend that has every operator."""
        return interface

    # Validating.

    @property
    def steps(self) -> int:
        """The most launches of an engine in one run."""
        return 1

    def shortened(self, sample: Arrays) -> Arrays:
        """A sample that is quicker to emulate, for the checks that need no reference."""
        return sample

    def inconsistencies(self, inputs: Iterable[Sample], outputs: Iterable[Sample]) -> list[str]:
        """What is wrong with a run's outputs by themselves."""
        return []

    def checked_parts(self, interface: Interface) -> list[int | None]:
        """The parts that a self-check runs alone. None stands for the whole model."""
        return [None]

    def checked_inputs(self, batch: int) -> Ports:
        """The `validation_inputs` that a self-check draws."""
        return {}

    @property
    def runners(self) -> list["Runner"]:
        """The execution context of each engine, in order. There are none off the GPU."""
        return [graph.runner for graph in self.graphs if graph.runner]

    def last_calls(self) -> list["EngineCall"]:
        """The latest call of each engine that has run, for the load test."""
        return [runner.last_call() for runner in self.runners if runner.is_bound]

    # Timing.

    def timed_launches(self) -> list[Any]:
        """What a search times on the GPU after a run. Each has a `launch` and a `stream`."""
        return [runner for runner in self.runners if runner.is_bound]

    def time(self, rows: Sequence[Sample], clock: Clock) -> HostTimes:
        """Time whole runs of one batch."""
        feed = self.interface.typed(join(self.interface.inputs, [row.arrays for row in rows]))
        return HostTimes(clock(lambda: self.run(feed)))
