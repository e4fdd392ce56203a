"""The machines of a run: by default, this one alone."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from trtforge.compiler.build.machine import find_machine
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.hardware import Machine
from trtforge.project.run.forks import Order
from trtforge.project.run.host import HOST
from trtforge.project.run.jobs import Job
from trtforge.project.run.placement import Member, Seat

Say = Callable[[str], None]
Wanted = Callable[[], bool]


class LostError(TrtforgeError):
    """The worker went away, so the job says nothing about the model."""


class Cluster:
    """This machine's own fork servers, which need no port and no setting up."""

    machine: Machine

    def __init__(self, jobs: int | None) -> None:
        HOST.cores = jobs or 0

    def find_machine(self, wanted_runtime: str) -> Machine:
        """Return the hardware that the probe writes into the keys."""
        self.machine = find_machine(wanted_runtime)
        return self.machine

    @cached_property
    def home(self) -> Member:
        """The machine that has the project."""
        return Member(HOST.offer(self.machine))

    def admit(self, jobs: Sequence[Job]) -> None:
        """Turn away the machines that cannot do these jobs as their keys say."""

    def members(self) -> list[Member]:
        """Return the machines that are in the cluster now."""
        return [self.home]

    def warm(self, heavy_imports: tuple[str, ...], imports: Sequence[str] = ()) -> None:
        """Start on the imports that a job will need."""
        HOST.warm(heavy_imports).expect(imports)

    def do(self, seat: Seat, order: Order, say: Say, wanted: Wanted) -> Path | None:
        """Do a job. If it was done elsewhere, return a folder that holds its output."""
        HOST.do(order, say, wanted)
        return None

    def close(self) -> None:
        """Leave no process behind."""
        HOST.close()
