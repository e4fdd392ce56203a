"""The record of which jobs are done, for a folder that has no DVC."""

from pathlib import Path
from typing import ClassVar

from trtforge.core.stored import Document
from trtforge.project.checksums import Checksums
from trtforge.project.dvc_adapter.cache import dvc_checksum
from trtforge.project.dvc_adapter.lockfile import Entry
from trtforge.project.layout import MODELS
from trtforge.project.run.jobs import Job


class Done(Document):
    """The file in which a ledger keeps each finished job's entry."""

    FILE: ClassVar[str] = "done.json"

    entries: dict[str, Entry] = {}


class Ledger:
    """The record of finished jobs. One is current if all that it read and wrote is unchanged."""

    def __init__(self) -> None:
        self.checksums = Checksums("artifacts", "md5")
        self.entries = self._read()
        self._md5: dict[Path, str] = {}
        self._waiting: list[Job] = []

    def is_current(self, job: Job) -> bool:
        """Return whether a job need not run. The jobs that it waits for must be done."""
        return job.name in self.entries and self.entries[job.name] == self._entry(job)

    def restore(self, job: Job) -> bool:
        """Bring back an earlier run's output for the same inputs, if one is kept."""
        return False

    def record(self, job: Job) -> None:
        """Note that the job has just been done."""
        self._forget(job)
        self.entries[job.name] = self._entry(job)
        Done(entries=self.entries).save(MODELS)

    def record_later(self, job: Job) -> None:
        """Note that an idle job is done. Its record can wait, since no job reads what it wrote."""
        self._forget(job)
        self._waiting.append(job)

    def catch_up(self) -> bool:
        """Record one of the jobs that were left for later, and return whether there was one."""
        if not self._waiting:
            return False
        self.record(self._waiting.pop(0))
        return True

    def record_probe(self) -> None:
        """Note that the probe has just run."""

    def flush(self) -> None:
        """Bring the files that others read up to date."""
        while self.catch_up():
            continue

    def close(self) -> None:
        """Write what is still unwritten."""
        self.flush()
        self.checksums.save()

    def _read(self) -> dict[str, Entry]:
        return Done.load(MODELS).entries if (MODELS / Done.FILE).exists() else {}

    def _entry(self, job: Job) -> Entry:
        for path in (*job.deps, *job.outs):
            if path not in self._md5:
                self._md5[path] = dvc_checksum(self.checksums, path)
        deps, outs = (
            {str(path): self._md5[path] for path in side} for side in (job.deps, job.outs)
        )
        return Entry(job.command, deps, outs)

    def _forget(self, job: Job) -> None:
        for path in job.outs:
            self._md5.pop(path, None)
