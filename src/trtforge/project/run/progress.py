"""How far a run is, and how long it has left."""

import json
import logging
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from trtforge.core import cache
from trtforge.core.logs import log
from trtforge.project.run.jobs import Job
from trtforge.project.run.placement import Member
from trtforge.project.stage import Needs


class Progress:
    """The display of a run: a line for each job and, on a terminal, a bar below them."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._left, self._total = dict.fromkeys(jobs), len(jobs)
        self._started: dict[Job, float] = {}
        self._past: dict[str, float] = json.loads(cache.read("seconds", str(Path.cwd())) or "{}")
        self._seen: dict[str, list[float]] = defaultdict(list)
        self._bar: Any = None
        self._members: Collection[Member] = ()

    def paths(self) -> dict[Job, float]:
        """Return the seconds of the critical path from each job that is left to the run's end."""
        found: dict[Job, float] = {}
        for job in reversed(self._left):
            later = (found.get(each, 0) for each in job.followers)
            found[job] = self._seconds(job) + max(later, default=0)
        return found

    def seconds_left(self) -> float:
        """Estimate the time left, from the critical path, the total work and the serial timings."""
        cores = sum(member.offer.cores for member in self._members) or 1
        gpus = sum(len(member.offer.gpus) for member in self._members) or 1
        work: dict[Needs, float] = defaultdict(float)
        for job in self._left:
            work[job.needs] += self._seconds(job)
        paths, alone = self.paths(), work.pop(Needs.CPU_ALONE, 0)
        timed = [path for job, path in paths.items() if job.needs is Needs.GPU_ALONE]
        longest = max(paths.values(), default=0)
        timings = longest - max(timed, default=0) + work[Needs.GPU_ALONE] / gpus
        return max(longest, timings, sum(work.values()) / cores) + alone

    def start(self, job: Job, where: str) -> None:
        """Note that a job has been handed to a machine."""
        self._started[job] = time.monotonic()
        log.info(f"Running stage '{job.name}'{where}.")

    def stop(self, job: Job) -> None:
        """Note that a job has ended without a result."""
        self._started.pop(job, None)

    def finish(self, job: Job) -> None:
        """Note that a job is done, or had no need to run."""
        del self._left[job]
        if (started := self._started.pop(job, None)) is not None:
            seconds = self._past[job.name] = time.monotonic() - started
            self._seen[job.stage.name].append(seconds)
            done = f"[{self._total - len(self._left)}/{self._total}]"
            left = f"; about {_clock(self.seconds_left())} left" if self._left else ""
            log.info(f"{done} {job.name} took {seconds:.1f} s{left}.")

    def show(self, members: Collection[Member]) -> None:
        """Redraw the bar."""
        self._members = members
        if self._bar is None:
            if not (self._started and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
                return
            from rich import console, progress

            columns = (progress.BarColumn(20), progress.MofNCompleteColumn())
            text = progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(
                *columns, text, console=console.Console(stderr=True, soft_wrap=True),
                transient=True, redirect_stdout=sys.stdout.isatty(),
            )  # fmt: skip
            self._bar.add_task("", total=self._total)
            self._bar.start()
        words = f"about {_clock(self.seconds_left())} left: {_names(self._started)}"
        done = self._total - len(self._left)
        self._bar.update(self._bar.task_ids[0], completed=done, description=words)

    def close(self) -> None:
        """Take the bar away, and remember the times for the next run's estimate."""
        if self._bar is not None:
            self._bar.stop()
        if self._seen:
            cache.write("seconds", str(Path.cwd()), json.dumps(self._past).encode())

    def _seconds(self, job: Job) -> float:
        if job.is_idle:
            return 0
        like = self._seen.get(job.stage.name)
        whole = self._past.get(job.name) or (statistics.fmean(like) if like else job.stage.seconds)
        spent = time.monotonic() - self._started.get(job, time.monotonic())
        return max(whole - spent, 0.1 * max(whole, spent))


def _clock(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else str(timedelta(seconds=round(seconds)))


def _names(jobs: Iterable[Job]) -> str:
    first, *others = [job.name for job in jobs] or [""]
    return f"{first} and {len(others)} more" if others else first
