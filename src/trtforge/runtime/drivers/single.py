"""The driver of a model that is one graph, run once."""

from trtforge.core.tensors import Arrays
from trtforge.runtime.drivers.base import Driver


class SingleDriver(Driver):
    """Passes a batch to the only graph."""

    exposes_engine = is_in_the_graph = True

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """The graph's outputs."""
        return self.graphs[0].run(feed, poison)
