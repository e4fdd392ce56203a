"""The machines of a run that uses a scheduler. They share no disk, so files are sent to them."""

import tempfile
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trtforge.compiler.build.machine import find_machine
from trtforge.core.errors import TrtforgeError, brief, explained
from trtforge.core.logs import log
from trtforge.core.records.hardware import Machine
from trtforge.evaluate.benchmark.history import add_lines
from trtforge.project.checksums import Checksums
from trtforge.project.layout import HISTORY, scratch
from trtforge.project.run import fleet_key, host
from trtforge.project.run.blobs import CHUNK_BYTES, md5_of
from trtforge.project.run.cluster import Cluster, LostError, Say, Wanted
from trtforge.project.run.forks import POLL_S, Order
from trtforge.project.run.host import HOST, Delivery
from trtforge.project.run.jobs import Job
from trtforge.project.run.network import check_handshake, configure_dask, full_address, route_to
from trtforge.project.run.placement import Member, Seat
from trtforge.project.run.sent_files import check_reads, files_to_send
from trtforge.project.unchanged import KeyFiles

LOOK_S = 0.5
# Workers that were waiting for a scheduler all find it within this time.
GATHER_S = 2


class Fleet(Cluster):
    """The workers of a scheduler, which is started here unless one runs at the address."""

    def __init__(self, address: str, workers: int) -> None:
        super().__init__(None)
        self.address, self._least = full_address(address), workers
        self._runtime, self._libraries = "auto", list[str]()
        self._members: dict[str, Member] = {}
        self._refusals: dict[str, str] = {}
        self._present: list[str] = []
        self._looked = 0.0
        self._open, self._starting = ExitStack(), threading.Lock()
        self._listeners: dict[str, Say] = {}
        self._checksums = Checksums("sent", "md5")
        self._sending: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def find_machine(self, wanted_runtime: str) -> Machine:
        """Return the kind of machine with the most GPUs, since rows must be timed on one kind."""
        self._runtime, self.home = wanted_runtime, Member(HOST.offer(find_machine()))
        self._wait_for_workers()
        return self._choose()

    def admit(self, jobs: Sequence[Job]) -> None:
        """Refuse the workers whose libraries are not those in these jobs' keys."""
        named = {name for job in jobs for name in job.key.get("versions", ())}
        self._libraries = sorted({*named, self.machine.runtime.name})
        for address in list(self._members):
            self._check_worker(address)
        if not any(each.offer.machine.gpu == self.machine.gpu for each in self._members.values()):
            raise self._none_fit()

    def members(self) -> list[Member]:
        """Return the workers that are connected now. A new one's versions are checked first."""
        if time.monotonic() > self._looked + LOOK_S:
            with explained(f"the scheduler at {self.address} has gone.", "Run this again."):
                self._present = list(self.client.nthreads())
            self._looked = time.monotonic()
            for address in self._members.keys() - self._present:
                log.warning(f"the worker {self._members.pop(address).offer.name} has gone.")
            for address in self._present:
                if address not in self._members and address not in self._refusals:
                    self._check_worker(address)
        return list(self._members.values())

    def warm(self, heavy_imports: tuple[str, ...], imports: Sequence[str] = ()) -> None:
        """Do nothing, because each worker does its own imports."""

    def do(self, seat: Seat, order: Order, say: Say, wanted: Wanted) -> Path | None:
        """Send a worker the files that it lacks, and fetch the job's output."""
        if not (address := seat.member.address):
            return super().do(seat, order, say, wanted)
        # The worker checks what it receives against these checksums, so they must be the key's.
        key_files = KeyFiles(seat.demand.job.key)
        read = [file for file in files_to_send(seat.demand) if file.is_file()]
        files = {str(file): self._checksums.file(file) for file in read}
        key_files.check()
        with self._sending[address]:
            paths = {md5: name for name, md5 in files.items()}
            for md5 in self._call(address, host.blobs, "lacking", list(paths)):
                self._send(address, md5, Path(paths[md5]))
        delivery = self._submit(seat, order, files, say, wanted)
        assert delivery is not None
        folder = Path(tempfile.mkdtemp(dir=scratch())) / "out"
        for name, md5 in delivery.files.items():
            self._fetch(address, md5, folder / name)
        check_reads(seat.demand, folder)
        if delivery.history:
            add_lines(HISTORY, delivery.history)
        return folder

    def close(self) -> None:
        """Leave no process behind, and let go of the scheduler."""
        super().close()
        with self._starting:
            self._open.close()

    @property
    def client(self) -> Any:
        """The Dask client, which connects when it is first used."""
        with self._starting:
            return self._client

    @cached_property
    def _client(self) -> Any:
        configure_dask(scratch())
        client = self._connect()
        client.subscribe_topic(host.TOPIC, self._on_event)
        return client

    def _on_event(self, event: tuple[float, dict[str, Any]]) -> None:
        if say := self._listeners.get(event[1].get("task", "")):
            say(event[1]["line"])

    def _submit(
        self, seat: Seat, order: Order, files: Mapping[str, str], say: Say, wanted: Wanted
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

    def _connect(self) -> Any:
        from distributed import Client

        fleet_key.make_key_if_missing()
        security = fleet_key.security("client")
        if not route_to(self.address):
            self._start_scheduler()
        with explained(f"cannot use the scheduler at {self.address}.", fleet_key.how_to_match()):
            check_handshake(self.address, security.get_connection_args("client")["ssl_context"])
            client = Client(self.address, security=security, set_as_default=False)
            return self._open.enter_context(client)

    def _start_scheduler(self) -> None:
        from distributed import SpecCluster

        from trtforge.project.run.servers import Scheduler

        parts, security = urlsplit(self.address), fleet_key.security("scheduler")
        options = {"protocol": "tls", "host": parts.hostname, "port": parts.port}
        scheduler = {
            "cls": Scheduler,
            "options": options | {"security": security, "dashboard": False},
        }
        way_out = "Name an address of this machine, or one at which a Dask scheduler runs."
        with explained(f"cannot start a scheduler at {self.address}.", way_out):
            cluster = SpecCluster(scheduler=scheduler, security=security, silence_logs=False)
            self._open.enter_context(cluster)
        log.info(f"Listening at {self.address}.")

    def _wait_for_workers(self) -> None:
        if len(self.members()) >= self._least:
            return
        log.info(f"Waiting for workers. On each machine, run: trtforge worker {self.address}")
        while len(self.members()) + len(self._refusals) < self._least:
            time.sleep(LOOK_S)
        time.sleep(GATHER_S)
        if not self.members():
            raise self._none_fit()

    def _choose(self) -> Machine:
        offers = sorted((each.offer for each in self._members.values()), key=lambda o: o.name)
        cards = Counter(str(offer.machine.gpu) for offer in offers for _ in offer.gpus)
        self.machine = max(
            (offer.machine for offer in offers),
            key=lambda each: (cards[str(each.gpu)], each == self.home.offer.machine, str(each)),
        )
        for member in self._members.values():
            self._remark_on_gpu(member)
        return self.machine

    def _check_worker(self, address: str) -> None:
        """Admit a worker, or refuse it by name."""
        known, name = self._members.pop(address, None), address
        try:
            workers = self.client.scheduler_info(n_workers=-1)["workers"]
            name = str(workers.get(address, {}).get("name", address))
            theirs = self._call(address, host.software, self._libraries)
            if unlike := _differences(theirs, host.software(self._libraries)):
                raise TrtforgeError(f"{unlike}. Install the same versions on both.")
            self._members[address] = known or Member(
                self._call(address, host.offer, self._runtime), address
            )
        except LostError:
            return
        except Exception as error:
            foreign = f"it is no `trtforge worker` of this version ({brief(error)})."
            reason = str(error) if isinstance(error, TrtforgeError) else foreign
            self._refusals[address] = f"the worker {name} is refused: {reason}"
            log.warning(self._refusals[address])
            with suppress(Exception):
                self._call(address, host.refused, reason)
            return
        if not known:
            offer = self._members[address].offer
            gpus = f" and {len(offer.gpus)} {offer.machine.gpu.name}" if offer.machine.gpu else ""
            log.info(f"The worker {name} joins, with {offer.cores} cores{gpus}.")
            if self._libraries:
                self._remark_on_gpu(self._members[address])

    def _remark_on_gpu(self, member: Member) -> None:
        if (gpu := member.offer.machine.gpu) and gpu != self.machine.gpu:
            chosen = self.machine.gpu
            why = (
                f"this run measures on {chosen.name} with {chosen.driver}."
                if chosen
                else "it joined too late. Use --workers to wait for it."
            )
            log.warning(f"the {gpu.name} of {member.offer.name} is not used: {why}")

    def _none_fit(self) -> TrtforgeError:
        return TrtforgeError("no worker can do this project's stages.", *self._refusals.values())

    def _call(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            answer = self.client.run(host.answer, function, *args, workers=[address])[address]
        except (OSError, KeyError, CancelledError) as error:
            raise LostError(f"its worker has gone ({error}).") from error
        if isinstance(answer, TrtforgeError):
            raise answer
        return answer

    def _send(self, address: str, md5: str, file: Path) -> None:
        with file.open("rb") as stream:
            for offset in range(0, file.stat().st_size + 1, CHUNK_BYTES):
                self._call(address, host.blobs, "write", md5, offset, stream.read(CHUNK_BYTES))

    def _fetch(self, address: str, md5: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            written = CHUNK_BYTES
            while written == CHUNK_BYTES:
                written = stream.write(self._call(address, host.blobs, "read", md5, stream.tell()))
        if md5_of(file) != md5:
            raise LostError("a file from its worker arrived damaged.")


def _differences(theirs: dict[str, str], ours: dict[str, str]) -> str:
    def has(versions: dict[str, str], name: str) -> str:
        return f"{name} {versions[name]}" if name in versions else f"no {name}"

    unlike = [name for name in {**ours, **theirs} if theirs.get(name) != ours.get(name)]
    return "; ".join(f"it has {has(theirs, n)}, and this machine {has(ours, n)}" for n in unlike)
