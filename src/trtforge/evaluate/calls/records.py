"""What the stages store about one cell of a model with `call`."""

from typing import ClassVar, Literal

from pydantic import BaseModel

from trtforge.core.records.call import CallProgram
from trtforge.core.records.library import LibrarySpeed
from trtforge.core.stored import Document
from trtforge.evaluate.benchmark.statistics import Timing
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.verdict import Status

GRAPH = "graph"
"""Beside a module's engine: the folder of its lowered graph, where emulation must run that."""


class ModuleResult(BaseModel):
    """One graph of a program, or one module that stays in PyTorch."""

    module: str
    calls: int
    time_share: float
    """The module's share of the whole call's time, in eager PyTorch where it was recorded."""
    runs_on: Literal["engine", "pytorch"]
    graph: str | None = None
    precision: str | None = None
    status: Status | None = None
    relative_error: float | None = None
    engine_sha256: str | None = None
    engine_bytes: int | None = None
    reason: str | None = None
    """Why it stays in PyTorch, or why its engine did not pass."""
    notes: list[str] = []


class CallValidation(Document):
    """The verdict on a whole program at one precision and batch size."""

    FILE: ClassVar[str] = "call.json"

    status: Status
    reason: str | None = None
    validated_on: Literal["engine", "emulation"] | None = None
    gpu: str | None = None
    accuracy: Accuracy | None = None
    data: str
    items: int
    held_out: int
    """So many of the items calibrate, and judge no precision that may rest on them."""
    program: CallProgram
    modules: list[ModuleResult]


class CallTiming(Timing):
    """The time of the whole call on engines, beside that in eager PyTorch."""

    eager: LibrarySpeed | None = None
