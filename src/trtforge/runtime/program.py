"""A program: a model's graphs on a backend, and the driver that runs them."""

from typing import TYPE_CHECKING

from trtforge.core.batching import Interface, Part
from trtforge.core.samples import Infer
from trtforge.core.tensors import Arrays
from trtforge.runtime.backends.base import Backend, Graph
from trtforge.runtime.drivers import make_driver

if TYPE_CHECKING:
    from trtforge.runtime.tensorrt.runner import Runner


class Program:
    """A model that is ready to run, one whole batch at a time."""

    def __init__(self, interface: Interface, backend: Backend) -> None:
        self.interface, self.driver = interface, make_driver(interface.driver)
        self.graphs = [backend.load(*each) for each in enumerate(interface.graphs)]
        self.driver.start(interface, self.graphs)

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """The outputs of one batch. `poison` is a byte to fill each engine's outputs with first."""
        return self.driver.run(feed, poison)

    def part(self, number: int | None) -> Infer:
        """What runs one graph alone or, for None, the whole model."""
        return self.run if number is None else lambda feed: self.graphs[number].run(feed, None)

    @property
    def runners(self) -> list["Runner"]:
        """The execution context of each engine, in the order in which they run."""
        return self.driver.runners

    @property
    def exposed(self) -> "Runner | None":
        """The engine, where a caller may launch it in place of the program."""
        return self.graphs[0].runner if self.driver.exposes_engine else None

    def keep_kernels(self) -> None:
        """Store the kernels that have been compiled, for the next load."""
        for runner in self.runners:
            runner.plan.keep_kernels()


class _Loaded:
    """The backend of one graph that is loaded already."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def load(self, number: int, part: Part | None) -> Graph:
        return self._graph


def driven(interface: Interface, whole_graph: Infer) -> Infer:
    """The model, from something that runs its whole exported or lowered graph once."""
    if make_driver(interface.driver).is_in_the_graph:
        return whole_graph
    graph = Graph(list(interface.inputs), lambda feed, _: whole_graph(feed))
    return Program(interface, _Loaded(graph)).run


def takes_device_memory(interface: Interface) -> bool:
    """Whether a caller can bind its own buffers to the engine, and need nothing else."""
    return make_driver(interface.driver).exposes_engine and not interface.draws_noise
