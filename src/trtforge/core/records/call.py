"""The records of a program that the user's `call` runs: which of its modules are engines."""

from typing import Any, ClassVar

from pydantic import BaseModel

from trtforge.core.config.data import Dataset
from trtforge.core.config.fields import Settings
from trtforge.core.stored import Document
from trtforge.core.tensors import Shape

MODULES = "modules"
RECORDED = "calls.recorded"
"""The name of a folder with one graph's recorded inputs, laid out as the dataset stage's."""


class CallSettings(Settings):
    """What it takes to run the user's program on their items."""

    source: str
    call: str
    data: str
    sampling: Dataset = Dataset()


class Argument(BaseModel):
    """One tensor or number among a call's arguments."""

    name: str
    value: int | float | None = None
    """That of a number which is written into the graph. Any other argument is an input."""
    min_shape: Shape = ()
    max_shape: Shape = ()


class ModuleGraph(BaseModel):
    """The graph for those calls of a module that have one structure."""

    name: str | None = None
    """That of its engine's folder. With none, these calls run in PyTorch."""
    structure: Any
    """Of the arguments, as `trtforge.serve.calls.trees` writes it."""
    arguments: list[Argument]
    equal_axes: list[list[tuple[int, int]]] = []
    """Groups of an argument's position and an axis, whose sizes varied and were always equal."""
    result: Any = None
    """The structure of what the call returns."""
    outputs: dict[str, str] = {}
    """The type in which the module gives each output."""
    on_host: list[str] = []
    """The outputs that a module on a GPU gives on the CPU."""


class CalledModule(BaseModel):
    """One method of one module, as the program called it."""

    path: str
    method: str
    calls: int
    time_share: float
    """Of the whole call's time in eager PyTorch, less that of other entries that it calls."""
    graphs: list[ModuleGraph] = []
    reason: str | None = None
    """Why it stays in PyTorch."""
    is_opened: bool = False
    """Whether the modules that it calls were considered in its place."""
    settings: list[dict[str, str]] = []
    """The checksums of its attributes and buffers by path, before and after its first call."""
    buffers: dict[str, str] = {}
    """Those of them that are of buffers which the model is made with, and so count as weights."""

    @property
    def title(self) -> str:
        """What the report and messages call it."""
        path = self.path or "model"
        return path if self.method == "forward" else f"{path}.{self.method}"


class CallProgram(Document):
    """The modules that a program calls, with the weights that it was proven with."""

    FILE: ClassVar[str] = "program.json"

    modules: list[CalledModule]
    weights: dict[str, str]
    """A checksum for each module that has weights of its own, by its path."""
    engines: dict[str, str] = {}
    """The checksum of each graph's engine, once a cell has passed."""

    @property
    def graph_owners(self) -> dict[str, CalledModule]:
        """The module behind each graph, by the graph's name."""
        return {graph.name: each for each in self.modules for graph in each.graphs if graph.name}
