"""The loop of a run: skip what is current, hand out what is ready, and record what is done."""

import logging
import os
import queue
import shutil
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from trtforge.core.errors import ExhaustedError, TrtforgeError, for_users
from trtforge.core.logs import LEVEL, log
from trtforge.core.resources import CORES, JOBS
from trtforge.project.cell import put_in_place
from trtforge.project.run.cluster import Cluster, LostError
from trtforge.project.run.forks import POLL_S, Order
from trtforge.project.run.jobs import Job
from trtforge.project.run.ledger import Ledger
from trtforge.project.run.placement import Demand, Member, Seat, suits, take_seat
from trtforge.project.run.progress import Progress
from trtforge.project.stage import Needs
from trtforge.project.unchanged import HAS_COPIES, ChangedError

MOST_LOSSES = 3
NO_WORKER_S = 600
WEIGHT_FILES = ("weights.bin", "model.engine")


class Coordinator:
    """The scheduler of one run. It gives each job to a machine once its inputs are ready."""

    def __init__(
        self, jobs: Sequence[Job], ledger: Ledger, cluster: Cluster, forced: Collection[Job]
    ) -> None:
        self.ledger, self.cluster, self.forced = ledger, cluster, forced
        self.progress = Progress(jobs)
        self.ran: list[Job] = []
        self.interrupted = False
        """Set it, from a signal handler, to end the run with what is finished."""
        self._unmet = {job: len(job.waits_for) for job in jobs}
        self._unexamined = deque(job for job in jobs if not job.waits_for)
        self._ready: list[Demand] = []
        self._seats: set[Seat] = set()
        self._ended: queue.SimpleQueue[tuple[Seat, Path | Exception | None]] = queue.SimpleQueue()
        self._failures: list[TrtforgeError] = []
        self._losses: Counter[Job] = Counter()
        self._sharers: dict[tuple[str, str, str], Member] = {}
        self._warmed: set[Job] = set()
        self._need_more_files: set[str] = set()
        self._busy_at = time.monotonic()

    def run(self) -> None:
        """Run the jobs. After a failure none starts, and those that are running finish."""
        try:
            while self._seats or ((self._unexamined or self._ready) and not self._failures):
                while self._unexamined and not (self._failures or self.interrupted):
                    self._examine(self._unexamined.popleft())
                members = self.cluster.members() if self._seats or self._ready else []
                for seat in [
                    s for s in self._seats if s.member not in (*members, self.cluster.home)
                ]:
                    self._end(seat, LostError("its worker has gone."))
                if self._ready and not (self._failures or self.interrupted):
                    self._hand_out(members)
                self.progress.show(members)
                self._collect()
                if self.interrupted:
                    raise KeyboardInterrupt
        finally:
            self._seats.clear()
            self.progress.close()
        if messages := dict.fromkeys(map(str, self._failures)):
            raise self._failures[0] if len(messages) == 1 else TrtforgeError(*messages)

    def _examine(self, job: Job) -> None:
        if job not in self.forced and self.ledger.is_current(job):
            log.debug(f"Stage '{job.name}' has not changed.")
        elif job.is_idle:
            job.cell.run(job.stage.name)
            self.ledger.record_later(job)
        elif job not in self.forced and self.ledger.restore(job):
            log.info(f"Stage '{job.name}' is restored from the cache.")
        else:
            self._warm_for(job)
            return self._ready.append(self._demand(job))
        self._done(job)

    def _demand(self, job: Job) -> Demand:
        read = [
            file for path in job.deps for name in WEIGHT_FILES if (file := path / name).exists()
        ]
        sizes = [file.stat().st_size for file in (*read, *job.user_files) if file.is_file()]
        demand = Demand(job, max(sizes, default=0), at_home=job.needs is Needs.PROJECT)
        outside = [path for path in job.user_files if path.is_absolute() or ".." in path.parts]
        if outside and self.cluster.home not in self.cluster.members():
            if not suits(self.cluster.home, job, self.cluster.machine):
                raise TrtforgeError(
                    f"{job.name} reads {outside[0]}, which is outside the project and so cannot be "
                    "sent to a worker.",
                    "Put it, or a link to it, in the project's folder.",
                )
            demand.at_home = True
        elif not self._need_more_files.isdisjoint(job.functions):
            self._bring_to_files(demand)
        return demand

    def _bring_to_files(self, demand: Demand) -> None:
        """For a job whose function needs more of the user's files than its key names."""
        self._need_more_files.update(demand.job.functions)
        demand.at_home = suits(self.cluster.home, demand.job, self.cluster.machine)
        demand.needs_whole_project = not demand.at_home

    def _warm_for(self, job: Job) -> None:
        pending = deque([job])
        while pending:
            if (each := pending.popleft()) not in self._warmed:
                self._warmed.add(each)
                self.cluster.warm(each.heavy_imports, each.imports)
                pending += each.followers

    def _hand_out(self, members: Sequence[Member]) -> None:
        """The job with the longest way still to go comes first; one that wants a machine, last."""
        paths = self.progress.paths()
        for demand in sorted(self._ready, key=lambda d: (d.wants_machine, -paths[d.job])):
            job = demand.job
            group = (job.stage.name, job.cell.model, job.cell.precision)
            able = [each for each in members if suits(each, job, self.cluster.machine)]
            if demand.at_home:
                able = [self.cluster.home]
            elif job.key.get("shares_work") and self._sharers.get(group) in able:
                able = [self._sharers[group]]
            if seat := take_seat(demand, able):
                self._sharers[group] = seat.member
                self._ready.remove(demand)
                self._start(seat)
        if self._seats:
            self._busy_at = time.monotonic()
        elif time.monotonic() > self._busy_at + NO_WORKER_S:
            raise TrtforgeError(
                f"for {NO_WORKER_S // 60} minutes no worker has been able to do "
                f"{self._ready[0].job.name}.",
                "Start one on the same kind of hardware, and run this again.",
            )

    def _start(self, seat: Seat) -> None:
        job, member = seat.demand.job, seat.member
        if job.needs is Needs.PROJECT:
            self.ledger.flush()  # The report checks the lineage of its results there.
        while member.address and self.ledger.catch_up():  # Recording replaces files to be sent.
            continue
        if not job.stage.files:
            shutil.rmtree(job.outs[0], ignore_errors=True)
        environment = {k: os.environ[k] for k in (LEVEL, "TRTFORGE_TRACEBACK") if k in os.environ}
        environment |= {CORES: str(seat.cores)} if job.stage.cores > 1 else {}
        environment |= {JOBS: str(member.offer.cores)}
        environment |= {"CUDA_VISIBLE_DEVICES": seat.gpu} if seat.gpu else {}
        environment |= {HAS_COPIES: "1"} if member.address else {}
        order = Order(
            job.stage.script,
            (job.cell.model, job.cell.precision, job.cell.batch),
            job.heavy_imports,
            environment,
            yields=job.needs not in (Needs.GPU_ALONE, Needs.CPU_ALONE),
            folder=Path.cwd(),
        )

        def say(line: str) -> None:
            if job.needs is not Needs.PROJECT:
                log.info(f"  {job.name}: {line}")
            elif log.isEnabledFor(logging.INFO):
                print(line, flush=True)

        def work() -> None:
            try:
                self._ended.put(
                    (seat, self.cluster.do(seat, order, say, lambda: seat in self._seats))
                )
            except Exception as error:
                self._ended.put((seat, error))

        self._seats.add(seat)
        self.progress.start(job, f" on {member.offer.name}" if member.address else "")
        threading.Thread(target=work, daemon=True).start()

    def _collect(self) -> None:
        waits = (self._seats or self._ready) and not (self._unexamined or self.interrupted)
        while waits and self._ended.empty() and self.ledger.catch_up():
            continue
        with suppress(queue.Empty):
            self._end(*self._ended.get(bool(waits or (self._seats and self._failures)), POLL_S))
            while True:
                self._end(*self._ended.get_nowait())

    def _end(self, seat: Seat, outcome: Path | Exception | None) -> None:
        if seat not in self._seats:  # It was given up for lost, and is being done again.
            return
        self._seats.remove(seat)
        seat.member.seats.remove(seat)
        job = seat.demand.job
        if isinstance(outcome, Exception):
            self.progress.stop(job)
            return self._retry_or_fail(seat, for_users(outcome))
        if outcome:
            put_in_place(outcome, job.stage.path(job.cell))
        self.ledger.record(job)
        self.ran.append(job)
        self._done(job)

    def _retry_or_fail(self, seat: Seat, error: TrtforgeError) -> None:
        demand, job = seat.demand, seat.demand.job
        self._losses[job] += isinstance(error, LostError)
        may_lack_files = seat.member.address and job.functions and not demand.needs_whole_project
        if isinstance(error, LostError) and self._losses[job] < MOST_LOSSES:
            log.warning(f"{job.name} will be done again: {error}")
        elif isinstance(error, ExhaustedError) and seat.had_company and not demand.alone:
            log.warning(f"{job.name} ran out of room beside other stages, and will run alone.")
            demand.alone = True
        elif may_lack_files and not isinstance(error, ChangedError):
            self._bring_to_files(demand)
            plan = "will run here" if demand.at_home else "will be sent the whole project"
            log.warning(
                f"{job.name} failed on a worker, which may lack a file that your function reads, "
                f"and {plan}."
            )
            log.debug(str(error))
        else:
            lost = TrtforgeError(f"{job.name} has lost {MOST_LOSSES} workers.", "See their logs.")
            self._failures.append(lost if isinstance(error, LostError) else error)
            others = " The stages that are running will finish first." if self._seats else ""
            return log.info(f"Stage '{job.name}' failed.{others}")
        self._ready.append(demand)

    def _done(self, job: Job) -> None:
        self.progress.finish(job)
        for follower in job.followers:
            self._unmet[follower] -= 1
            if not self._unmet[follower]:
                self._unexamined.append(follower)
