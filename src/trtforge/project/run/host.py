"""A machine's side of a run. Dask calls the functions at the end of this module."""

import asyncio
import csv
import platform
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from trtforge.compiler.build.machine import find_machine
from trtforge.core import resources
from trtforge.core.errors import TrtforgeError, for_users
from trtforge.core.logs import log
from trtforge.core.records.hardware import Machine, RuntimeName
from trtforge.core.stored import digest, sha256
from trtforge.project.keys import LIBRARY
from trtforge.project.layout import HISTORY
from trtforge.project.run.blobs import Blobs
from trtforge.project.run.forks import ForkServer, Order
from trtforge.project.versions import versions
from trtforge.runtime.gpu.cuda import gpus_like_the_first
from trtforge.runtime.tensorrt import library

TOPIC = "trtforge"
# What every machine of a run must have alike, besides the libraries in the stages' keys.
SHARED_LIBRARIES = ("dask", "distributed", "numpy", "pydantic")


@dataclass
class Offer:
    """The cores, memory and GPUs that a machine offers to a run."""

    name: str
    cores: int
    memory: int
    machine: Machine
    gpus: list[str]
    """For each GPU, the CUDA_VISIBLE_DEVICES that shows it alone."""


@dataclass
class Delivery:
    """The files and timings that a job left on a machine that shares no disk with the project."""

    files: dict[str, str]
    history: list[list[str]]


@dataclass
class Outcome:
    """The lines that a job printed, with its error or its output."""

    lines: list[str] = field(default_factory=list)
    error: TrtforgeError | None = None
    delivery: Delivery | None = None


class Host:
    """This machine as a worker, with its fork servers and its store of files."""

    def __init__(self) -> None:
        self.name, self.cores = platform.node(), 0
        self.blobs: Blobs | None = None
        self.started_with = ""
        self._servers: dict[tuple[str, ...], ForkServer] = {}
        self._lock = threading.Lock()

    def offer(self, machine: Machine) -> Offer:
        """Return this machine's cores, memory and GPUs."""
        gpus = gpus_like_the_first() if machine.gpu else []
        cores = self.cores or resources.cores()
        return Offer(self.name, cores, resources.free_memory(), machine, gpus)

    def warm(self, imports: tuple[str, ...] = ()) -> ForkServer:
        """Return the server with these imports besides the usual ones, started if need be."""
        with self._lock:
            if imports not in self._servers or not self._servers[imports].is_alive:
                self._servers[imports] = ForkServer(imports)
            return self._servers[imports]

    def do(self, order: Order, say: Callable[[str], None], wanted: Callable[[], bool]) -> None:
        """Do a job in the folder that it names."""
        self.warm(order.imports).run(order, say, wanted)

    def close(self) -> None:
        """Leave no process behind."""
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()


HOST = Host()


async def answer(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function off Dask's event loop. An error is returned, unlike a lost worker's."""
    try:
        return await asyncio.to_thread(function, *args)
    except Exception as error:
        return for_users(error)


def software(libraries: list[str]) -> dict[str, str]:
    """Return the versions of Python and these libraries, and the checksum of trtforge's code."""
    if HOST.started_with not in ("", installed_state()):
        raise TrtforgeError("its libraries have changed since it started. Start it again.")
    runtimes = {name: library.installed(name) for name in get_args(RuntimeName)}
    found = versions([*SHARED_LIBRARIES, *libraries])
    found |= {name: each.version for name, each in runtimes.items() if each and name in libraries}
    python = ".".join(platform.python_version_tuple()[:2])
    return found | {"Python": python, "trtforge": f"with the checksum {_own_code()}"}


def installed_state() -> str:
    """Return a checksum that changes when any library, or trtforge's own code, does."""
    records = (each.name for folder in sys.path for each in Path(folder).glob("*.dist-info"))
    return digest([_own_code(), sorted(records)])


def _own_code() -> str:
    return digest([sha256(file) for file in sorted(LIBRARY.rglob("*.py"))])[:12]


def offer(wanted_runtime: str) -> Offer:
    """Return this worker's cores, memory and GPUs."""
    if HOST.blobs is None:
        raise TrtforgeError("it was not started by `trtforge worker`.")
    return HOST.offer(find_machine(wanted_runtime))


def do(order: Order, name: str, files: Mapping[str, str], out: Path) -> Outcome:
    """Do a job for a fleet, in a new folder with the `files` that it reads."""
    from distributed import get_worker

    worker: Any = get_worker()
    task, outcome = worker.state.tasks[worker.get_current_task()], Outcome()

    def say(line: str) -> None:
        outcome.lines.append(line)
        worker.log_event(TOPIC, {"task": task.key, "line": line})

    def wanted() -> bool:
        return task.state == "executing" and worker.status.name == "running"

    try:
        assert HOST.blobs, "only a `trtforge worker` is admitted"
        log.info(f"Running {name}.")
        with tempfile.TemporaryDirectory(dir=HOST.blobs.folder) as scratch:
            folder = Path(scratch)
            HOST.blobs.lay_out(files, folder)
            HOST.do(replace(order, folder=folder), say, wanted)
            timed = (folder / HISTORY).read_text("utf-8") if (folder / HISTORY).exists() else ""
            history = list(csv.reader(timed.splitlines()))[1:]
            outcome.delivery = Delivery(HOST.blobs.take(folder / out), history)
    except Exception as error:
        outcome.error = for_users(error)
    return outcome


def blobs(method: str, *args: Any) -> Any:
    """Call a method of this worker's store of files."""
    return getattr(HOST.blobs, method)(*args)


def refused(reason: str) -> None:
    """Tell whoever watches this worker why it gets no work."""
    log.warning(f"a run refuses this worker: {reason}")
