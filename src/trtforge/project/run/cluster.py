"""The machines of a run: by default, this one alone."""

import logging
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from trtforge.compiler.build.machine import find_machine
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.hardware import Machine
from trtforge.project.layout import scratch
from trtforge.project.run import host
from trtforge.project.run.forks import POLL_S, Order
from trtforge.project.run.host import HOST, Delivery
from trtforge.project.run.jobs import Job
from trtforge.project.run.network import configure_dask
from trtforge.project.run.placement import Member, Seat

Say = Callable[[str], None]
Wanted = Callable[[], bool]


class LostError(TrtforgeError):
    """The worker went away, so the job says nothing about the model."""


class Cluster:
    """One Dask worker inside this process, which needs no port and no setting up."""

    machine: Machine

    def __init__(self, jobs: int | None) -> None:
        HOST.cores = jobs or 0
        self._open, self._starting = ExitStack(), threading.Lock()
        self._listeners: dict[str, Say] = {}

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

    def warm(self, imports: tuple[str, ...]) -> None:
        """Start on some imports that a job will need."""
        HOST.warm(imports)

    def do(self, seat: Seat, order: Order, say: Say, wanted: Wanted) -> Path | None:
        """Do a job. If it was done elsewhere, return a folder that holds its output."""
        self._submit(seat, order, None, say, wanted)
        return None

    def close(self) -> None:
        """Leave no process behind."""
        HOST.close()
        with self._starting:
            self._open.close()

    @property
    def client(self) -> Any:
        """The Dask client, which starts when the first job does."""
        with self._starting:
            return self._client

    @cached_property
    def _client(self) -> Any:
        configure_dask(scratch())
        client = self._connect()
        client.subscribe_topic(host.TOPIC, self._on_event)
        return client

    def _connect(self) -> Any:
        from distributed import Client, SpecCluster

        from trtforge.project.run.servers import Scheduler, Worker

        options = {"protocol": "inproc://", "dashboard": False}
        resources = {"nthreads": self.home.offer.cores + 1, "memory_limit": 0}
        cluster = SpecCluster(
            scheduler={"cls": Scheduler, "options": options},
            workers={"home": {"cls": Worker, "options": options | resources}},
            silence_logs=logging.CRITICAL + 1,
        )
        self._open.enter_context(cluster)
        return self._open.enter_context(Client(cluster, set_as_default=False))

    def _on_event(self, event: tuple[float, dict[str, Any]]) -> None:
        if say := self._listeners.get(event[1].get("task", "")):
            say(event[1]["line"])

    def _submit(
        self, seat: Seat, order: Order, files: Mapping[str, str] | None, say: Say, wanted: Wanted
    ) -> Delivery | None:
        from distributed import KilledWorker

        job, task, received = (
            seat.demand.job,
            f"{seat.demand.job.name}-{uuid.uuid4().hex}",
            list[str](),
        )

        def on_line(line: str) -> None:
            received.append(line)
            say(line)

        self._listeners[task] = on_line
        work = (host.do, order, job.name, files, job.stage.path(job.cell))
        future = self.client.submit(*work, key=task, workers=seat.member.address)
        # On a busy machine Dask's own timeout can end in an error that is no timeout.
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(POLL_S):
                if not wanted():
                    raise LostError("its worker has gone.")
            outcome: host.Outcome = future.result()
        except (CancelledError, KilledWorker, OSError) as error:
            raise LostError(f"its worker has gone ({error}).") from error
        finally:
            del self._listeners[task]
            future.release()
        for line in outcome.lines[len(received) :]:  # The result can overtake the last of them.
            say(line)
        if outcome.error:
            raise outcome.error
        return outcome.delivery
