"""Which machine and GPU a job gets, and when."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trtforge.core.records.hardware import Machine
from trtforge.project.run.host import Offer
from trtforge.project.run.jobs import Job
from trtforge.project.stage import Needs

# A process with the libraries loaded, before it reads any weights.
BASE_BYTES = 2**29
MOST_ON_A_GPU = 6
GPU_COPIES = 3


@dataclass(eq=False)
class Demand:
    """The resources that a job asks of a machine."""

    job: Job
    weights: int
    """The bytes of the largest graph or engine that it reads."""
    alone: bool = False
    """It ran out of memory in company."""
    at_home: bool = False
    needs_whole_project: bool = False
    """Its function reads files that its key does not name, and only a worker can run it."""

    @property
    def memory(self) -> float:
        """An estimate of the job's memory, in bytes."""
        return (
            BASE_BYTES * (3 if self.job.heavy_imports else 1) + self.job.stage.copies * self.weights
        )

    @property
    def wants_machine(self) -> bool:
        """Whether nothing else may run beside it."""
        times_the_host = self.job.needs is Needs.GPU_ALONE and self.job.stage.is_host_bound
        return self.alone or times_the_host or self.job.needs is Needs.CPU_ALONE


@dataclass(eq=False)
class Member:
    """A machine that takes part. `address` is None for the coordinator's own."""

    offer: Offer
    address: str | None = None
    seats: list["Seat"] = field(default_factory=list)


@dataclass(eq=False)
class Seat:
    """The cores and the GPU that a job holds on a machine."""

    demand: Demand
    member: Member
    cores: int
    gpu: str | None
    had_company: bool = False


def suits(member: Member, job: Job, machine: Machine) -> bool:
    """Return whether a machine has the GPU, or the CPU, that the job's key names."""
    if job.needs in (Needs.GPU, Needs.GPU_ALONE):
        return member.offer.machine.gpu == machine.gpu
    return job.needs is not Needs.CPU_ALONE or member.offer.machine.cpu == machine.cpu


def take_seat(demand: Demand, members: Sequence[Member]) -> Seat | None:
    """Reserve a seat on one of these machines, if any has room. Those with no GPU fill up first."""
    for member in sorted(members, key=lambda m: (bool(m.offer.gpus), len(m.seats) / m.offer.cores)):
        if seat := _seat(demand, member):
            member.seats.append(seat)
            for each in member.seats:
                each.had_company |= len(member.seats) > 1
            return seat
    return None


def _seat(demand: Demand, member: Member) -> Seat | None:
    offer, seats, needs = member.offer, member.seats, demand.job.needs
    # An idle machine takes any job, however large: only trying can show that it does not fit.
    if seats and (
        any(each.wants_machine for each in (demand, *(seat.demand for seat in seats)))
        or sum(seat.cores for seat in seats) >= offer.cores
        or demand.memory + sum(seat.demand.memory for seat in seats) > offer.memory
    ):
        return None
    if needs not in (Needs.GPU, Needs.GPU_ALONE):
        return Seat(demand, member, 1, None)
    cores = max(1, min(demand.job.stage.cores, offer.cores // len(offer.gpus)))
    gpu_bytes = offer.machine.gpu.memory_mib * 2**20 if offer.machine.gpu else 0

    def users(gpu: str) -> list[Demand]:
        return [seat.demand for seat in seats if seat.gpu == gpu]

    def has_room(gpu: str) -> bool:
        # Other work waits for a timing at the GPU's lock, and meanwhile does its part on the CPU.
        timings = [each for each in (demand, *users(gpu)) if each.job.needs is Needs.GPU_ALONE]
        held = sum(BASE_BYTES + GPU_COPIES * each.weights for each in (demand, *users(gpu)))
        fits = len(users(gpu)) < MOST_ON_A_GPU and held <= gpu_bytes
        return not users(gpu) or (len(timings) < 2 and fits)

    free = sorted(filter(has_room, offer.gpus), key=lambda gpu: len(users(gpu)))
    return Seat(demand, member, cores, free[0]) if free else None
