"""What a backend is. Emulation is one too, and lives with validation."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trtforge.core.batching import Part
from trtforge.core.tensors import Arrays

if TYPE_CHECKING:
    from trtforge.runtime.gpu.interpreter import PartKernels
    from trtforge.runtime.tensorrt.runner import Runner


@dataclass
class Graph:
    """One of a model's graphs, loaded on a backend."""

    inputs: Collection[str]
    run: Callable[[Arrays, int | None], Arrays]
    """Takes a feed, and a byte to fill an engine's outputs with first."""
    runner: "Runner | None" = None
    """The execution context, where the graph is an engine on a GPU."""
    kernels: "PartKernels | None" = None
    """For a host part that our kernels can run. `run` takes the batches that they leave."""


class Backend(Protocol):
    """Loads the graphs of one model."""

    def load(self, number: int, part: Part | None) -> Graph:
        """The graph of the part with this number. A model with no parts has one, for None."""
